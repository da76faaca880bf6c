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
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def read_image_folder(folder: Path, paths: list[Path], size: int | None) -> Source:
    places = [path.relative_to(folder).parts[:-1] for path in paths]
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
    from PIL import Image, ImageOps

    path = paths[0]
    try:
        modes = set()
        for path in paths:
            with Image.open(path) as header:
                modes.add(header.mode)
                if header.mode.startswith(("I", "F")):
                    raise InputError(
                        f"{path} has more than 8 bits a pixel. Give such pictures as an .npz file."
                    )
        channels = channels or (1 if modes <= set(_GREY_MODES) else 3)
        for row, path in enumerate(paths):
            with Image.open(path) as stored:
                picture = ImageOps.exif_transpose(stored).convert("L" if channels == 1 else "RGB")
            pixels = np.atleast_3d(np.asarray(picture.resize((size, size)) if size else picture))
            if row == 0:
                # They stay in memory as bytes beside their float32 encoding.
                what = f"{len(paths):,} pictures of {pixels.shape[1]}×{pixels.shape[0]} pixels"
                require_memory(5 * len(paths) * pixels.size, what, "Set a smaller data.image_size.")
                images = np.empty((len(paths), channels, *pixels.shape[:2]), np.uint8)
            if pixels.shape[:2] != images.shape[2:]:
                raise InputError(
                    f"{path} differs in size from {paths[0]}. Set data.image_size to resize all "
                    "the pictures, for example to 32."
                )
            images[row] = pixels.transpose(2, 0, 1)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture: {error}. Remove it.") from None
    return images
