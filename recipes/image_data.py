"""Conversations with any number of images, which are read again each time that a row is used."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import datasets
from chat_data import ConversationArguments, Turns, conversation_columns, read_turns
from common import log
from data_sources import Table
from examples import dates
from PIL import Image, ImageDraw, ImageOps
from transformers.image_transforms import convert_to_rgb

_IMAGES = ("images", "image", "image_paths", "image_path", "image_url", "img", "photo", "picture", "file_name")
_MARK = re.compile(r"\n?<image>\n?")  # as LLaVA's data has it
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)  # Pillow raises all of these.


@dataclass
class ImageChatArguments(ConversationArguments):
    images_column: str | None = field(default=None, metadata={"help": "An image or its path, or a list of them."})
    image_folder: str | None = field(default=None, metadata={"help": "Where paths start. By default, at the data."})
    max_length: int | None = field(default=None, metadata={"help": "Conversations of more tokens are left out."})


def select_image_chats(table: Table, data: ImageChatArguments, is_kept: Callable[[Turns], bool]) -> datasets.Dataset:
    """Rows that hold "turns". Each is tried now, so that a bad one does not end the run hours later."""
    pictures = _image_columns(table, data.images_column)
    texts = conversation_columns(Table(table.rows.remove_columns(pictures), table.source), data)
    source = Path(table.source).expanduser()
    folder = Path(data.image_folder or (source.parent if source.is_file() else source)).expanduser().absolute()

    def read(batch: dict[str, list[Any]]) -> dict[str, list[Turns]]:
        rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
        return {"turns": [_conversation([row[n] for n in texts], [row[n] for n in pictures], folder) for row in rows]}

    rows, kept, images = table.rows.select_columns([*texts, *pictures]).with_transform(read), [], 0
    for number in range(len(rows)):
        try:
            turns = rows[number]["turns"]
            if any(turn["role"] == "assistant" and turn["content"] for turn in turns) and is_kept(turns):
                kept.append(number)
                images += len(images_in(turns))
        except _UNREADABLE as error:
            raise ValueError(f"Row {number + 1} of {table.source!r}: {error}") from None
    cause = "have no answer" + (f" or are longer than --max_length {data.max_length}" if data.max_length else "")
    if not kept:
        raise ValueError(f"The conversations in {table.source!r} {cause}.")
    log.info("%s: %d rows of %s, with %d images", table.source, len(kept), repr(rows.column_names)[1:-1], images)
    if len(kept) < len(rows):
        log.warning("Left out %d of %d conversations, which %s.", len(rows) - len(kept), len(rows), cause)
    if not images:
        log.warning("Found no image. If one of %s holds them, give --images_column.", table.rows.column_names)
    return rows.select(kept)


def images_in(turns: Turns) -> list[dict[str, Any]]:
    return [part for turn in turns for part in turn["content"] if part["type"] == "image"]


def _image_columns(table: Table, given: str | None) -> list[str]:
    """Of several, a row's first that is filled counts: rows of one file may have "image" or "images"."""
    if given:
        return [table.column("--images_column", given, _IMAGES)]
    features = table.rows.features
    typed = [name for name, kind in features.items() if isinstance(getattr(kind, "feature", kind), datasets.Image)]
    if len(typed) > 1:
        raise ValueError(f"{table.source!r} has images in the columns {typed}. Give one as --images_column.")
    return typed or [column for name in _IMAGES for column in table.named(name)]


def _conversation(texts: list[Any], pictures: list[Any], folder: Path) -> Turns:
    turns = []
    for role, value in zip(("user", "assistant"), texts, strict=False):
        if len(texts) == 2 and not isinstance(value, list | dict):
            value = {"role": role, "content": "" if value is None else str(value)}
        turns += read_turns(value or [], (str, list))
    turns = [{**turn, "content": _parts(turn["content"])} for turn in turns]
    if images_in([turn for turn in turns if turn["role"] == "assistant"]):
        raise ValueError("an answer holds an image, but the model writes only text.")

    listed = next(filter(None, map(_as_list, pictures)), [])
    if not images_in(turns) and (first := next((turn for turn in turns if turn["role"] == "user"), None)):
        first["content"][:0] = [{"type": "image", "image": None} for _ in listed]
    places = [part for part in images_in(turns) if not part["image"]]
    is_repeated = listed == [part["image"] for part in images_in(turns)]
    if turns and len(places) != len(listed) and not is_repeated:
        raise ValueError(f"its turns have places for {len(places)} images, but it lists {len(listed)}.")
    for part in images_in(turns):
        part["image"] = read_image(part["image"] or listed.pop(0), folder)
    return turns


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError):
            value = json.loads(value)  # as a CSV file holds it
    return [each for each in (value if isinstance(value, list) else [value]) if each]


def _parts(content: str | list[Any]) -> list[dict[str, Any]]:
    """In the one form that all templates take. Arrow gives each part the keys of all others, with None."""
    if isinstance(content, str):
        content = [part for text in _MARK.split(content) for part in ({"type": "image"}, text)][1:]
    parts = []
    for given in content:
        part = given if isinstance(given, dict) else {"text": given}
        image = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
        kind = part.get("type") or ("image" if image else "text")
        if kind in ("image", "image_url"):
            parts.append({"type": "image", "image": image})
        elif kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f'{given!r:.120} is not a part like {{"type": "text", "text": "some text"}} or '
                '{"type": "image", "image": "a.jpg"}.'
            )
        elif part["text"].strip():
            parts.append({"type": "text", "text": part["text"]})
    return parts


def read_image(source: Any, folder: Path) -> Image.Image:
    """Upright, in RGB, and white where it was transparent."""
    if isinstance(source, dict):
        source = next(filter(None, map(source.get, ("bytes", "path", "url"))), source)
    if not isinstance(source, str | bytes | Image.Image):
        raise ValueError(f"{source!r:.120} is not an image, or the path of one.")
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        raise ValueError(f"the image {source!r} is on the web. Download it, and give its path.")
    if isinstance(source, str) and not source.startswith(("data:", "file:")):
        source = folder / Path(source.strip().replace("\\", "/")).expanduser()
        if not source.is_file():
            raise ValueError(f"the image {str(source)!r} does not exist. Correct its path, or give --image_folder.")
    try:
        image = source
        if isinstance(image, str):
            with urlopen(image) as stream:
                image = stream.read()
        if not isinstance(image, Image.Image):
            image = Image.open(BytesIO(image if isinstance(image, bytes) else image.read_bytes()))
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Converting would clip it to white.
            image = image.convert("I").point(lambda value: value / 257)
        return Image.fromarray(convert_to_rgb(image, return_numpy=True))
    except _UNREADABLE as error:
        name = repr(str(source)) if isinstance(source, Path) else f"{source!r:.60}"
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"cannot read the image {name}: {cause}.") from None


def pictures_of_dates(count: int = 200) -> Table:
    """Each shows a date in words, and the answer is that date in ISO 8601."""
    rows = []
    for row in dates(count):
        image = Image.new("RGB", (384, 96), "white")
        ImageDraw.Draw(image).text((192, 48), row["source"], "black", anchor="mm", font_size=24)
        rows.append({"image": image, "prompt": "Log this date.", "completion": f"Logged as {row['target']}."})
    return Table(datasets.Dataset.from_list(rows), "Pictures of dates")
