"""The measurements in the docs. As a package, they come before an installed one of this name."""
