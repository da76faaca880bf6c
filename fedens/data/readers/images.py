"""Folders of pictures: class/picture, or client/class/picture."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedens.data.limits import require_memory
from fedens.data.readers.arrays import from_arrays
from fedens.data.records import Source
from fedens.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
_GREY_MODES = ("1", "L", "LA")


def image_files(folder: Path) -> list[Path]:
    """The pictures anywhere under `folder`, sorted by path, without hidden ones."""
    depth = len(folder.parts)
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(p for p in found if not any(part.startswith(".") for part in p.parts[depth:]))


def read_image_folder(folder: Path, paths: list[Path], size: int | None) -> Source:
    places = [path.parts[len(folder.parts) : -1] for path in paths]
    for path, place in zip(paths, places, strict=True):
        if len(place) not in (1, 2) or len(place) != len(places[0]):
            raise InputError(
                f"{path} is out of place. Arrange all the pictures as class/picture, or all as "
                "client/class/picture."
            )
    arrays = {"x": read_images(paths, size), "y": np.array([place[-1] for place in places])}
    if len(places[0]) == 2:
        arrays["client"] = np.array([place[0] for place in places])
    return from_arrays(arrays)


def read_images(
    paths: list[Path], size: int | None, channels: int | None = None
) -> NDArray[np.uint8]:
    """Pictures as (rows, channels, height, width): grey if all are, resized if `size` is set."""
    images = np.empty((len(paths), 0, 0, 0), np.uint8)
    for row, path in enumerate(paths):
        pixels = _read_image(path, size, channels)
        if row and pixels.shape[1:] != images.shape[2:]:
            raise InputError(
                f"{path} differs in size from {paths[0]}. Set data.image_size to resize all the "
                "pictures, for example to 32."
            )
        if len(pixels) > images.shape[1]:  # the first picture, or the first in colour
            # They stay in memory as bytes beside their float32 encoding.
            what = f"{len(paths):,} pictures of {pixels.shape[2]}×{pixels.shape[1]} pixels"
            require_memory(5 * len(paths) * pixels.size, what, "Set a smaller data.image_size.")
            grey, images = images[:row], np.empty((len(paths), *pixels.shape), np.uint8)
            if row:
                images[:row] = grey
        images[row] = pixels
    return images


def _read_image(path: Path, size: int | None, channels: int | None) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            if stored.mode.startswith(("I", "F")):
                raise InputError(
                    f"{path} has more than 8 bits a pixel. Give such pictures as an .npz file."
                )
            is_grey = channels == 1 if channels else stored.mode in _GREY_MODES
            ImageOps.exif_transpose(stored, in_place=True)
            picture = stored.convert("L" if is_grey else "RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture: {error}. Remove it.") from None
    pixels = np.asarray(picture.resize((size, size)) if size else picture)
    return np.atleast_3d(pixels).transpose(2, 0, 1)
