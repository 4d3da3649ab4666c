"""Shapes3D: a cube or a cylinder in a room, under the four shifts of An et al. (2022).

The factors are those of DeepMind's 3D Shapes. The pictures are drawn here, by casting rays.
"""

import colorsys
import functools
from typing import NamedTuple

import numpy as np

from domainbed_fair.data.samples import Samples

SHAPES, COLOURS, DOMAINS = ("cube", "cylinder"), ("red", "orange"), ("source", "target")
ROWS = 2000, 5000
HUES = np.array([colorsys.hsv_to_rgb(hue / 10, 1, 1) for hue in range(10)])  # the first two are the groups'
SCALES = np.linspace(0.75, 1.25, 8)
TURNS = np.radians(np.linspace(-30, 30, 15))  # of the camera about the object
WALL, FLOOR, OBJECT = SURFACES = range(3)
TO_THE_WALLS, EYE, ZOOM = 7.0, np.array([0, 3.2, -6.0]), 2.6
LIGHT = np.array([-0.4, 0.75, -0.53])
RAYS_A_SIDE = 2  # of a pixel


class Mix(NamedTuple):
    """How often a domain has each value."""

    cells: tuple[int, ...]  # a red cube, an orange cube, a red cylinder, an orange cylinder
    scales: tuple[int, ...]


USUAL, SWAPPED = (1, 4, 4, 1), (4, 1, 1, 4)
ALL, MOSTLY_SMALL, SMALLEST = (1,) * 8, (4, 4, 3, 1, 1, 1, 1, 1), (1, 1, 0, 0, 0, 0, 0, 0)
SHIFTS = {
    "Sshift1": (Mix(USUAL, MOSTLY_SMALL), Mix(USUAL, MOSTLY_SMALL[::-1])),
    "Sshift2": (Mix(USUAL, ALL), Mix(SWAPPED, ALL)),
    "Dshift": (Mix(USUAL, SMALLEST), Mix(USUAL, ALL)),
    "Hshift": (Mix(USUAL, SMALLEST), Mix(SWAPPED, ALL)),
}


def make_shapes(shift: str, size: int) -> Samples:
    rng = np.random.RandomState(0)  # NumPy promises never to change this stream

    def drawn(field: str) -> np.ndarray:
        weights = (np.array(getattr(mix, field)) for mix in SHIFTS[shift])
        parts = [
            rng.choice(len(own), rows, p=own / own.sum()) for own, rows in zip(weights, ROWS, strict=True)
        ]
        return np.concatenate(parts)

    (y, z), scale = np.divmod(drawn("cells"), 2), drawn("scales")
    turn, wall, floor = (rng.randint(len(values), size=len(y)) for values in (TURNS, HUES, HUES))
    palettes = np.stack([HUES[wall], HUES[floor], HUES[z]], 1)
    scene = functools.cache(functools.partial(_scene, size))
    x = np.empty((len(y), size, size, 3), np.uint8)
    for row, palette in enumerate(palettes):
        x[row] = (255 * scene(y[row], scale[row], turn[row]) @ palette).round()
    return Samples(x, y, z, np.repeat([0, 1], ROWS), SHAPES, COLOURS, DOMAINS)


def _scene(size: int, shape: int, scale: int, turn: int) -> np.ndarray:
    """By row × column × surface: how much of that surface's colour the pixel shows."""
    eye, rays = _camera(size * RAYS_A_SIDE, TURNS[turn])
    to_wall = ((np.sign(rays) * TO_THE_WALLS - eye) / rays)[..., ::2]
    height = eye[1] + to_wall.min(2) * rays[..., 1]
    surface = np.where(height < 0, FLOOR, WALL)
    light = np.where(surface == WALL, 0.7 + 0.2 * to_wall.argmin(2), 0.9)

    is_hit, normals = _object(SHAPES[shape], SCALES[scale], eye, rays)
    surface[is_hit], light[is_hit] = OBJECT, 0.45 + 0.55 * (normals[is_hit] @ LIGHT).clip(0)
    shares = np.eye(len(SURFACES))[surface] * light[..., None]
    return shares.reshape(size, RAYS_A_SIDE, size, RAYS_A_SIDE, -1).mean((1, 3))


def _camera(side: int, turn: float) -> tuple[np.ndarray, np.ndarray]:
    """Where it stands, and each ray's direction. The second axis of space points up."""
    ahead = np.array([0, 1.0, 0]) - EYE
    ahead /= np.linalg.norm(ahead)
    right, places = np.array([1.0, 0, 0]), (2 * np.arange(side) + 1) / side - 1
    rays = ZOOM * ahead + places[None, :, None] * right - places[:, None, None] * np.cross(ahead, right)
    rotation = np.array([[np.cos(turn), 0, np.sin(turn)], [0, 1, 0], [-np.sin(turn), 0, np.cos(turn)]])
    return EYE @ rotation, rays @ rotation + 1e-9  # so that none is parallel to a face


def _object(shape: str, radius: float, eye: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which rays meet it, and its normal there. A ray must be within all its bounds at once."""
    from_centre = eye - [0, radius, 0]
    faces = (np.array([-radius, radius])[:, None, None, None] - from_centre) / rays
    enters, leaves, normals = faces.min(0), faces.max(0), -np.sign(rays)[..., None] * np.eye(3)
    if shape == "cylinder":  # its side takes the place of the faces along the first axis
        flat, start = rays * [1, 0, 1], from_centre * [1, 0, 1]
        squares = (flat**2).sum(2)
        nearest = -(flat @ start) / squares
        half = np.sqrt((nearest**2 - (start @ start - radius**2) / squares).clip(0))
        enters[..., 0], leaves[..., 0] = nearest - half, nearest + half
        normals[..., 0, :] = (start + enters[..., :1] * flat) / radius
    last = enters.argmax(2)[..., None, None]
    return enters.max(2) < leaves.min(2), np.take_along_axis(normals, last, 2)[:, :, 0]
