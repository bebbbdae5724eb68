"""The recipe for conversations with images: its data, its labels, and whole runs on tiny models."""

import base64
import json
import re
import sys

import datasets
import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image

from tests.recipes.test_task_recipes import chat, letters, run_script
from tests.support import models
from tests.support.launching import ROOT
from tests.support.parity import assert_close

sys.path.insert(0, str(ROOT / "recipes"))
from data_sources import load_splits
from image_chat import ProcessorArguments, collate, fits, load_processor
from image_data import ImageChatArguments, images_in, read_image, select_image_chats

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}</s>-{% endfor %}"
)
RED, BLUE = (255, 0, 0), (0, 0, 255)
sweep = pytest.mark.sweep


def tiny_processor(family="llava"):
    tokenizer, square = letters(None), {"height": 8, "width": 8}
    if family == "gemma3":
        special = {"image_token": "<soft>", "boi_token": "<start>", "eoi_token": "<end>"}
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=special, **tokenizer.special_tokens_map
        )
        images = transformers.Gemma3ImageProcessorPil(size=square)
        return transformers.Gemma3Processor(images, tokenizer, TEMPLATE.replace("MARK", "<start>"), 4)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    template = TEMPLATE.replace("MARK", "<image>")
    if family == "idefics3":  # as SmolVLM, which cuts each image into tiles
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
        return transformers.Idefics3Processor(images, tokenizer, 1, template)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=square)
    return transformers.LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)


def text(words):
    return {"type": "text", "text": words}


def image(**source):
    return {"type": "image", **source}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for name, colour in (("red", RED), ("blue", BLUE)):
        Image.new("RGB", (12, 9), colour).save(tmp_path / "pictures" / f"{name}.png")
    return tmp_path


def write(folder, *rows):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "a.jsonl")


def load(processor=None, **flags):
    data, processor = ImageChatArguments(**flags), processor or tiny_processor()

    def select(table):
        return select_image_chats(table, data, lambda turns: fits(turns, processor, data.max_length))

    return load_splits(data, select, None)[0]


def outline(row):
    """Each turn's texts, and the colour of each image."""
    return [[part.get("text") or part["image"].getpixel((0, 0)) for part in turn["content"]] for turn in row["turns"]]


PATHS = ["pictures/red.png", "pictures/blue.png"]
FORMS = {
    "parts": {"messages": chat([image(image=PATHS[0]), image(path=PATHS[1]), text("which")], [text("red")])},
    "openai": {"messages": chat([*({"type": "image_url", "image_url": {"url": p}} for p in PATHS), "which"], "red")},
    "trl": {"messages": chat([image(text=None), image(), text("which")], "red"), "images": PATHS},
    "trl without places": {"messages": chat("which", "red"), "Images": PATHS},
    "trl pair": {"prompt": chat("which"), "completion": chat("", "red")[1:], "images": PATHS},
    "both ways": {"messages": chat([*(image(url=p) for p in PATHS), text("which")], "red"), "images": PATHS},
    "llava": {
        "conversations": [{"from": "human", "value": "<image>\n<image>\nwhich"}, {"from": "gpt", "value": "red"}],
        "image": PATHS,
    },
    "windows": {"question": "which", "answer": "red", "image_paths": [p.replace("/", "\\") for p in PATHS]},
}


@sweep
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_conversation(folder, form):
    assert [*map(outline, load(train_file=write(folder, FORMS[form])))] == [[[RED, BLUE, "which"], ["red"]]]


@sweep
def test_rows_have_their_images_in_any_place_or_none(folder):
    inline = "data:image/png;base64," + base64.b64encode((folder / PATHS[1]).read_bytes()).decode()
    turns = {"messages": chat("a", "b")}
    rows = [turns | {"image": "red.png"}, turns | {"images": [inline, (folder / PATHS[0]).as_uri()]}, turns]
    rows += [{"messages": []}, {"messages": chat("a", " ")}]
    rows = load(train_file=write(folder, *rows), image_folder=str(folder / "pictures"))
    assert [outline(row)[0] for row in rows] == [[RED, "a"], [BLUE, RED, "a"], ["a"]]
    (folder / "a.csv").write_text(f"Photo;Question;Answer\n{PATHS[0]};a;b\n;a;b\n")
    assert [outline(row)[0] for row in load(train_file=str(folder / "a.csv"))] == [[RED, "a"], ["a"]]


@sweep
def test_a_dataset_holds_its_images_itself(folder):
    def save(name, last):
        images = [[{"bytes": (folder / PATHS[0]).read_bytes(), "path": None}], [], [{"bytes": last, "path": None}]]
        turns = [chat([*[image()] * len(each), text("a")], [text("b")]) for each in images]
        rows = datasets.Dataset.from_dict({"messages": turns, "scans": images})
        rows.cast_column("scans", datasets.List(datasets.Image())).to_parquet(folder / name / "train.parquet")
        return str(folder / name)

    rows = load(dataset_name=save("good", (folder / PATHS[1]).read_bytes()))
    assert [outline(row)[0] for row in rows] == [[RED, "a"], ["a"], [BLUE, "a"]]
    with pytest.raises(ValueError, match=r"Row 3 of .*cannot identify image"):
        load(dataset_name=save("bad", b"not an image"))


@sweep
def test_images_arrive_upright_and_in_rgb(tmp_path):
    sideways, exif = Image.new("RGB", (4, 2), BLUE), Image.Exif()
    sideways.putpixel((0, 0), RED)
    exif[ExifTags.Base.Orientation] = 6
    sideways.save(tmp_path / "a.png", exif=exif)
    upright = read_image("a.png", tmp_path)
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), RED)
    for saved, colour in [
        (Image.new("RGBA", (2, 2)), (255, 255, 255)),
        (Image.new("L", (2, 2), 7), (7, 7, 7)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), RED),
        (Image.new("RGB", (2, 2), RED).convert("P"), RED),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), (100, 100, 100)),
    ]:
        saved.save(tmp_path / "a.tiff")
        assert read_image("a.tiff", tmp_path).getpixel((0, 0)) == colour, saved.mode


@sweep
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["gone.png"]}, "gone.png' does not exist.*--image_folder"),
        ({"images": ["a.jsonl"]}, "cannot read the image .*a.jsonl': its format is unknown"),
        ({"images": ["half.png"]}, "cannot read the image .*half.png': .*truncated"),
        ({"images": ["data:image/png;base64,AAAA"]}, "cannot read the image 'data:"),
        ({"images": ["https://example.invalid/a.png"]}, "is on the web"),
        ({"images": [PATHS]}, "is not an image, or the path of one"),
        ({"messages": chat("<image>a", "b")}, "places for 1 images, but it lists 0"),
        ({"messages": chat("<image>a", "b"), "images": PATHS}, "places for 1 images, but it lists 2"),
        ({"messages": chat([text("<image>")], "b")}, "has 0 images, but .* has 1 <image>"),
        ({"messages": chat([{"type": "video", "path": "a.mp4"}], "b")}, "'video'.* is not a part"),
        ({"messages": chat("a", [image(path=PATHS[0])])}, "an answer holds an image"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "is not a turn"),
    ],
)
def test_a_bad_row_is_named(folder, row, message):
    (folder / "half.png").write_bytes((folder / PATHS[0]).read_bytes()[:50])
    good = {"messages": chat("a", "b")}
    with pytest.raises(ValueError, match=rf"Row 2 of '.*a.jsonl': .*{message}"):
        load(train_file=write(folder, good, good | row))


MIXED = [
    {"messages": chat("no picture", "none")},
    {"messages": chat("<image>which", "red", "and <image> or <image>", "blue"), "images": [PATHS[0], *PATHS]},
    {"messages": chat("this", "blue"), "images": PATHS[1:]},
]


@sweep
@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3"])
def test_only_the_answers_and_their_ends_have_labels(folder, family):
    processor = tiny_processor(family)
    batch = collate(list(load(processor, train_file=write(folder, *MIXED))), processor)
    assert batch["pixel_values"].flatten(0, -4).flatten(1).any(1).sum() == (20 if family == "idefics3" else 4)
    assert ((batch["labels"] == batch["input_ids"]) | (batch["labels"] == -100)).all()
    answers = [processor.tokenizer.decode(row[row >= 0]) for row in batch["labels"]]
    assert answers == ["none</s>", "red</s>blue</s>", "blue</s>"]


@sweep
def test_max_length_counts_the_tokens_of_images(folder):
    rows = [{"messages": chat("a", "b"), "images": PATHS[:count]} for count in range(3)]
    assert [len(images_in(row["turns"])) for row in load(train_file=write(folder, *rows), max_length=26)] == [0, 1]
    with pytest.raises(ValueError, match="longer than --max_length 5"):
        load(train_file=write(folder, *rows), max_length=5)


@sweep
def test_image_options_reach_the_processor_or_are_refused(tmp_path):
    tiny_processor().save_pretrained(tmp_path)
    assert not load_processor(tmp_path, {"do_normalize": False}).image_processor.do_normalize
    with pytest.raises(ValueError, match=re.escape("has ['do_normalise'], but")):
        load_processor(tmp_path, {"do_normalise": False})
    with pytest.raises(ValueError, match="must be a JSON object"):
        ProcessorArguments("size=8").parsed()


def losses_of(pool, ranks, folder, flags, **options):
    figures, *_ = pool.run(ranks, run_script, "image_chat.py", [*flags, "--output_dir", folder], **options)
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [*(entry["loss"] for entry in history if "loss" in entry), *figures["loss"]]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llava", "cp=2"),
        *(pytest.param(family, "cp=2", marks=sweep) for family in ("gemma3", "idefics3")),
        *(pytest.param("llava", layout, marks=sweep) for layout in ("tp=2", "pp=2", "dp_shard=2")),
    ],
)
def test_two_ranks_log_the_losses_of_one(pool, folder, family, layout):
    processor = tiny_processor(family)
    processor.save_pretrained(folder / "model")
    token = processor.tokenizer.convert_tokens_to_ids("<soft>" if family == "gemma3" else "<image>")
    parts = {**models.OTHERS["llava"], "vision_config": models.OTHERS["gemma3"]["vision_config"]}
    model = models.tiny_model(family, "ImageTextToText", **(parts if family == "idefics3" else {}))
    model.config.image_token_id = token
    model.save_pretrained(folder / "model")
    file = write(folder, *MIXED, *MIXED, MIXED[0], MIXED[0])
    flags = ["--model_name_or_path", folder / "model", "--train_file", file, "--validation_file", file]
    flags += ["--max_steps", 4, "--optim", "sgd", "--learning_rate", 0.1]
    sizes = "--per_device_train_batch_size {0} --per_device_eval_batch_size {0}"
    expected = losses_of(pool, 1, folder / "one", [*flags, *sizes.format(2).split()])
    flags += [*sizes.format(1 if layout == "dp_shard=2" else 2).split(), "--parallel_config", layout]
    assert_close(losses_of(pool, 2, folder / "two", flags), expected, "losses")
    assert len(expected) == 6 and expected[-1] < expected[-2]
    saved = transformers.pipeline("image-text-to-text", str(folder / "two"))
    assert saved(text=chat([image(path=str(folder / PATHS[0])), text("which")]), max_new_tokens=2)


@pytest.mark.pretrained
def test_smolvlm_logs_the_same_losses_on_two_context_ranks(pool, tmp_path):
    flags = ["--max_steps", 2, "--max_eval_samples", 1, "--image_options", '{"do_image_splitting": false}']
    expected = losses_of(pool, 1, tmp_path, flags, time_limit=300)
    assert expected[-1] < expected[-2]
    losses = losses_of(pool, 2, tmp_path, [*flags, "--parallel_config", "cp=2"], time_limit=300)
    assert_close(losses, expected, "losses")
