"""Reads a dataset of images from a folder that has a subfolder for each class."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from fl_chain.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
# Images are resized to the usual side, unless all have one size and it is at most the largest.
_USUAL_SIDE, _LARGEST_KEPT_SIDE = 64, 256
# A dataset's decoded images are cached if they all fit in this many bytes.
_CACHE_BYTES = 2**30


def visible(folder: Path) -> list[Path]:
    """Lists a folder by name, without hidden files and what macOS, Windows and Jupyter leave."""
    litter = ("__macosx", "thumbs.db", "desktop.ini")
    paths = (p for p in folder.iterdir() if p.name.lower() not in litter and p.name[0] != ".")
    return sorted(paths, key=lambda path: path.name.casefold())


def list_images(folder: Path, notes: list[str]) -> tuple[NDArray[Any], NDArray[np.str_]]:
    """Lists the image files under `folder`, and each one's class, which is its subfolder's name.
    Other files are reported in `notes`."""
    files, classes, others = [], [], []
    for entry in visible(folder):
        for path in _walk(entry):
            if path != entry and path.suffix.lower() in SUFFIXES:
                files.append(path)
                classes.append(entry.name)
            else:
                others.append(path)
    if others and not files:
        raise InputError(
            f"{folder} holds neither IDX files, nor tables, nor a folder of images for each class"
        )
    if others:
        notes.append(f"{folder}: left out {len(others)} files, such as {others[0]}")
    return np.array(files, object), np.array(classes, np.str_)


def list_unlabelled(path: Path, notes: list[str]) -> NDArray[Any]:
    """Lists the image files at any depth under `path`, which may itself be one."""
    found = list(_walk(path))
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{path} holds no image: give a folder of images, or one file")
    if others := [file for file in found if file.suffix.lower() not in SUFFIXES]:
        notes.append(f"{path}: left out {len(others)} files, such as {others[0]}")
    return np.array(files, object)


def common_shape(files: Sequence[Path], side: int | None) -> tuple[int, int, int]:
    """Chooses the channels, height and width that all the images are converted to.

    They stay grey if all are grey. Unless `side` is given, they keep their size if all have the
    same one and it is not large.
    """
    sizes, channels = set(), 1
    for path in files:
        with _open_image(path) as image:
            sizes.add(image.size)
            channels = channels if image.mode[0] in "1LIF" else 3
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= _LARGEST_KEPT_SIDE:
        return channels, size[1], size[0]
    return channels, side or _USUAL_SIDE, side or _USUAL_SIDE


class ImageFiles(Dataset[tuple[Tensor, Tensor]]):
    """A dataset that decodes image files on demand, to pixels from 0 to 1. It caches the decoded
    images if all of them fit in 1 GiB."""

    def __init__(self, files: Sequence[Path], targets: Tensor, shape: Sequence[int]) -> None:
        self._files, self.all_targets, self._shape = files, targets, shape
        self._cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pixels = self._cache.get(index := int(index))
        if pixels is None:
            pixels = _decode(self._files[index], *self._shape)
            if pixels.nbytes * len(self) <= _CACHE_BYTES:
                self._cache[index] = pixels
        return pixels / (255 if pixels.dtype == torch.uint8 else 65535), self.all_targets[index]


def _decode(path: Path, channels: int, height: int, width: int) -> Tensor:
    with _open_image(path) as image:
        image.draft(None, (max(height, width),) * 2)  # a JPEG decodes faster at a smaller size
        upright = ImageOps.exif_transpose(image)
        # Scans often have 16 bits, which a conversion to grey would clip.
        mode = "F" if image.mode[0] == "I" else "L" if channels == 1 else "RGB"
        pixels = np.array(upright.convert(mode).resize((width, height)))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).expand(channels, -1, -1)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def _walk(entry: Path) -> Iterator[Path]:
    if not entry.is_dir():
        yield entry
        return
    for child in visible(entry):
        yield from _walk(child)
