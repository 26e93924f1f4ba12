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
# A note names this many unused files of each kind.
_NAMED = 10


def visible(folder: Path) -> list[Path]:
    """Lists a folder by name, without hidden files and what macOS, Windows and Excel leave."""
    litter = ("__macosx", "thumbs.db", "desktop.ini")
    paths = (p for p in folder.iterdir() if p.name.lower() not in litter)
    paths = (p for p in paths if not p.name.startswith((".", "~$")))
    return sorted(paths, key=lambda path: path.name.casefold())


def note_unused(folder: Path, unused: Sequence[Path], notes: list[str]) -> None:
    """Reports what a folder holds that is not read: by name, or if that is much, by kind."""
    kinds: dict[str, list[str]] = {}
    for path in unused:
        name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
        kinds.setdefault("/" if path.is_dir() else path.suffix.lower(), []).append(name)
    parts = [
        ", ".join(names[:_NAMED])
        + f" and {len(names) - _NAMED:,} more such" * (len(names) > _NAMED)
        for names in kinds.values()
    ]
    if parts:
        notes.append(f"{folder}: left out {', '.join(parts)}")


def list_images(folder: Path, notes: list[str]) -> tuple[NDArray[Any], NDArray[np.str_]]:
    """Lists the image files under `folder`, and each one's class, which is its subfolder's name.
    Other files are reported in `notes`."""
    files, classes, others = [], [], []
    for entry in visible(folder):
        for path in list(_walk(entry)) or [entry]:
            if path != entry and path.suffix.lower() in SUFFIXES:
                files.append(path)
                classes.append(entry.name)
            else:
                others.append(path)
    if others and not files:
        raise InputError(
            f"{folder} holds neither IDX files, nor tables, nor a folder of images for each class"
        )
    note_unused(folder, others, notes)
    return np.array(files, object), np.array(classes, np.str_)


def list_unlabelled(path: Path, notes: list[str]) -> NDArray[Any]:
    """Lists the image files at any depth under `path`, which may itself be one."""
    found = list(_walk(path))
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{path} holds no image: give a folder of images, or one file")
    note_unused(path, [file for file in found if file.suffix.lower() not in SUFFIXES], notes)
    return np.array(files, object)


def survey(
    files: Sequence[Path], side: int | None, notes: list[str]
) -> tuple[tuple[int, int, int], float | None]:
    """Chooses the channels, height and width that all the images are converted to, and the value
    that counts as white in images of floats, if there are such.

    They stay grey if all are grey. Unless `side` is given, they keep their size if all have the
    same one and it is not large.
    """
    sizes, channels, peaks, stacks = set(), 1, [], []
    for path in files:
        with _open_image(path) as image:
            sizes.add(image.size)
            channels = channels if image.mode[0] in "1LIF" else 3
            if image.mode == "F":
                peaks.append(float(np.abs(_floats(image, path)).max()))
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO has a preview
                stacks.append(path)
    if stacks:
        notes.append(f"read only the first frame of {len(stacks)} images, such as {stacks[0]}")
    white = (max(peaks) or 1) if peaks else None
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= _LARGEST_KEPT_SIDE:
        return (channels, size[1], size[0]), white
    return (channels, side or _USUAL_SIDE, side or _USUAL_SIDE), white


class ImageFiles(Dataset[tuple[Tensor, Tensor]]):
    """A dataset that decodes image files on demand, to pixels from 0 to 1. It caches the decoded
    images if all of them fit in 1 GiB. `white` is the value that becomes 1 in images of floats."""

    def __init__(
        self,
        files: Sequence[Path],
        targets: Tensor,
        shape: Sequence[int],
        white: float | None = None,
    ) -> None:
        self._files, self.all_targets, self._shape = files, targets, shape
        self._white = white
        self._cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pixels = self._cache.get(index := int(index))
        if pixels is None:
            pixels = _decode(self._files[index], self._white, *self._shape)
            if pixels.nbytes * len(self) <= _CACHE_BYTES:
                self._cache[index] = pixels
        return pixels / (255 if pixels.dtype == torch.uint8 else 1), self.all_targets[index]


def _decode(path: Path, white: float | None, channels: int, height: int, width: int) -> Tensor:
    with _open_image(path) as image:
        image.draft(None, (max(height, width),) * 2)  # a JPEG decodes faster at a smaller size
        upright = ImageOps.exif_transpose(image)
        if image.mode[0] in "IF":  # scans have more bits than a conversion to grey would keep
            white = 65535 if image.mode != "F" else _white_of(_floats(upright, path), white, path)
            pixels = np.array(upright.convert("F").resize((width, height))) / np.float32(white)
        else:
            opaque = _opaque(upright) if upright.has_transparency_data else upright
            pixels = np.array(
                opaque.convert("L" if channels == 1 else "RGB").resize((width, height))
            )
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).expand(channels, -1, -1)


def _opaque(image: Image.Image) -> Image.Image:
    """Lays an image on white, as viewers do, or on black if it is itself all white."""
    image = image.convert("RGBA")
    for colour in ("white", "black"):
        flat = Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
        if np.asarray(flat).min() < 255:
            break
    return flat


def _floats(image: Image.Image, path: Path) -> NDArray[Any]:
    if not np.isfinite(pixels := np.asarray(image)).all():
        raise InputError(f"the image {path} holds NaN or infinity: fill those pixels")
    return pixels


def _white_of(pixels: NDArray[Any], declared: float | None, path: Path) -> float:
    """Where the schema gives no scale, floats run from 0 to 1 or to 255."""
    if not declared and not 0 <= pixels.min() <= pixels.max() <= 255:
        raise InputError(
            f"the image {path} runs from {pixels.min():g} to {pixels.max():g}: give the value of "
            'white in the schema, as "scaling": [{"scale": 1000}]'
        )
    return declared or (1 if pixels.max() <= 1 else 255)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def _walk(entry: Path) -> Iterator[Path]:
    if not entry.is_dir():
        yield entry
        return
    for child in visible(entry):
        yield from _walk(child)
