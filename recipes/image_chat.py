"""Fine-tune a vision-language model on conversations with images, on the assistant's turns alone. It needs Pillow.

accelerate launch --multi_gpu --num_processes 2 recipes/image_chat.py --parallel_config cp=2 --train_file chats.jsonl
"""

import json
import sys
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

if not find_spec("PIL"):
    sys.exit("error: This recipe needs Pillow. Run `pip install pillow`.")

import torch
from chat_data import Turns, find_answers, label_answers, render
from common import ModelArguments, TrainingArguments, layout, load_model, main
from data_sources import hold_out, load_splits
from image_data import ImageChatArguments, images_in, pictures_of_dates, select_image_chats
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_parallel


@dataclass
class ProcessorArguments:
    image_options: str = field(default="{}", metadata={"help": "Settings of the image processor, as a JSON object."})

    def parsed(self) -> dict[str, Any]:
        try:
            return {**json.loads(self.image_options)}
        except (ValueError, TypeError):
            raise ValueError("""--image_options must be a JSON object, such as '{"do_resize": false}'.""") from None


def load_processor(name: str, options: dict[str, Any]) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(name, **options)
    except ImportError as error:  # Those that also take videos need torchvision.
        raise ValueError(" ".join(str(error).split())) from None
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{name} has no processor for images. Choose a vision-language model.")
    if not processor.chat_template:
        raise ValueError("The processor has no chat template. Choose a chat model, or give its --tokenizer_name.")
    if unknown := options.keys() - (known := processor.image_processor.valid_kwargs.__annotations__.keys()):
        raise ValueError(f"--image_options has {sorted(unknown)}, but the image processor takes {sorted(known)}.")
    return processor


def collate(rows: list[dict[str, Turns]], processor: Any) -> dict[str, torch.Tensor]:
    """The processor takes the whole batch, since each family joins the images of several rows in its own way."""
    chats = [row["turns"] for row in rows]
    options = {"padding": True, "padding_side": "right"}
    options |= {"return_offsets_mapping": True, "return_text_replacement_offsets": True}
    batch = processor.apply_chat_template(
        chats,
        tokenize=True,
        return_dict=True,
        return_tensors=None,  # SmolVLM's would try to convert the replacements too, if the first row has none.
        sanitize_control_tokens=False,  # It would move the offsets.
        processor_kwargs=options,
    )
    places = batch.pop("offset_mapping")
    replacements = batch.pop("text_replacement_offsets", None) or [[]] * len(chats)
    each_row = zip(chats, batch["input_ids"], places, replacements, strict=True)
    batch["labels"] = [_labels(*row, processor) for row in each_row]
    return dict(batch.convert_to_tensors("pt"))


def _labels(turns: Turns, ids: list[int], places: list[list[int]], images: list[Any], processor: Any) -> list[int]:
    """`places` count in the text that has each image's tokens in place of its mark."""
    text = render(turns, processor)
    answers = list(find_answers(turns, text, processor))
    if len(images) != len(images_in(turns)):
        raise ValueError(f"{type(processor).__name__} does not tell where it puts images, so no answer can be found.")
    for image in reversed(images):
        start, stop = image["span"]
        text, gain = text[:start] + image["replacement"] + text[stop:], len(image["replacement"]) - (stop - start)
        answers = [(first + gain, last + gain) if first >= stop else (first, last) for first, last in answers]
    return label_answers(ids, places, text, answers, processor.tokenizer)


def fits(turns: Turns, processor: Any, max_length: int | None) -> bool:
    """A conversation is never truncated, as that could cut through an image's tokens."""
    text, mark, count = render(turns, processor), getattr(processor, "image_token", None), len(images_in(turns))
    if mark and text.count(mark) != count:
        raise ValueError(f"it has {count} images, but the chat template's text for it has {text.count(mark)} {mark}.")
    return not max_length or collate([{"turns": turns}], processor)["input_ids"].shape[1] <= max_length


def build_trainer(
    source: ModelArguments, images: ProcessorArguments, data: ImageChatArguments, args: TrainingArguments
) -> hf_parallel.Trainer:
    processor = load_processor(source.tokenizer_name or source.model_name_or_path, images.parsed())
    is_kept = partial(fits, processor=processor, max_length=data.max_length)
    select = partial(select_image_chats, data=data, is_kept=is_kept)
    training, held_out = hold_out(*load_splits(data, select, lambda: select(pictures_of_dates())), data, args.seed)
    args.remove_unused_columns = False  # The collator reads them.
    return hf_parallel.Trainer(
        model=load_model(AutoModelForImageTextToText, source, args),
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        data_collator=partial(collate, processor=processor),
        processing_class=processor,
        parallel_plugin=layout(args),
    )


if __name__ == "__main__":
    defaults = {
        "model_name_or_path": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "output_dir": "outputs/image_chat",
        "learning_rate": 2e-5,
        "max_eval_samples": 4,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
    }
    main(build_trainer, (ModelArguments, ProcessorArguments, ImageChatArguments, TrainingArguments), defaults, steps=10)
