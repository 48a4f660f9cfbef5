"""How many tokens a picture takes in each family, and which. It needs neither PyTorch nor the pixels.

The sizes are those that transformers' processors arrive at, and the tests hold them to that.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from model_runtime.models.files import read_json

Settings = Mapping[str, Any]
TokenText = Callable[[int], str]


class Layout(NamedTuple):
    text: str  # replaces the marker in a rendered prompt
    rows: int  # how often `Vision.token` is in that text; each stands for one embedding
    options: Settings  # for the image processor
    grid: tuple[int, int] | None = None  # the embeddings' rows and columns, where positions have axes


class Vision:
    """What a checkpoint's config files say of pictures."""

    processor_class: ClassVar[str]

    def __init__(self, config: Settings, processor: Settings, image_processor: Settings) -> None:
        self.config, self.processor, self.image_processor = config, processor, image_processor
        self.token: int = config.get("image_token_id") or config["image_token_index"]
        self.marker = self.token  # the token that a chat template writes for a picture
        vocab_size = config["text_config"].get("vocab_size") or math.inf
        self.filler = self.token if self.token < vocab_size else 0  # stands for `token` in a request

    def inline(self, text_of: TokenText) -> str:
        """All that a chat template writes for a picture."""
        return text_of(self.marker)

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        """The picture is scaled down to about `most_tokens`, as far as the family can."""
        raise NotImplementedError


class Idefics3(Vision):
    """Square tiles, and then the whole picture as one more."""

    processor_class = "Idefics3ImageProcessorPil"

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        settings, each = self.image_processor, self.processor.get("image_seq_len", 169)
        tile = settings["max_image_size"]["longest_edge"]
        edge = min(settings["size"]["longest_edge"], tile * math.isqrt(max(most_tokens // each - 1, 1)), 4096)
        rows = columns = 0
        if settings.get("do_image_splitting", True) and edge > tile:
            short = _shorter_side(width, height, edge)
            short = max(short + short % 2, 1)
            long = math.ceil(edge / tile) * tile
            scaled = (edge, short) if width >= height else (short, edge)
            short = math.ceil(_shorter_side(scaled[0], scaled[1], long) / tile) * tile
            columns, rows = (long // tile, short // tile)[:: 1 if scaled[0] >= scaled[1] else -1]
        around, embedded = "<fake_token_around_image>", text_of(self.token) * each
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{embedded}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" * bool(lines) + f"{around}<global-img>{embedded}{around}"
        return Layout(text, (rows * columns + 1) * each, {"size": {"longest_edge": edge}})


def _shorter_side(width: int, height: int, longer: int) -> int:
    aspect = width / height
    return int(longer / aspect if width >= height else longer * aspect)


class SmolVlm(Idefics3):
    processor_class = "SmolVLMImageProcessorPil"


class Gemma3(Vision):
    processor_class = "Gemma3ImageProcessorPil"

    def __init__(self, config: Settings, processor: Settings, image_processor: Settings) -> None:
        super().__init__(config, processor, image_processor)
        self.marker = config["boi_token_index"]

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        rows = self.config.get("mm_tokens_per_image", 256)
        text = text_of(self.marker) + text_of(self.token) * rows + text_of(self.config["eoi_token_index"])
        return Layout(f"\n\n{text}\n\n", rows, {"do_pan_and_scan": False})


class Gemma4(Vision):
    processor_class = "Gemma4ImageProcessorPil"
    _BUDGETS = (70, 140, 280, 560, 1120)

    def __init__(self, config: Settings, processor: Settings, image_processor: Settings) -> None:
        super().__init__(config, processor, image_processor)
        self.filler = config["text_config"].get("pad_token_id") or 0  # whose own embeddings each layer adds
        self._side = image_processor.get("patch_size", 16) * image_processor.get("pooling_kernel_size", 3)

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        most_tokens = min(most_tokens, self.image_processor.get("max_soft_tokens", 280))
        budget = max((each for each in self._BUDGETS if each <= most_tokens), default=self._BUDGETS[0])
        factor = math.sqrt(budget * self._side**2 / (height * width))
        short, long = (math.floor(factor * side / self._side) for side in sorted((width, height)))
        rows = short * long or min(max(width, height) // min(width, height), budget)
        opener, closer = (text_of(self.config[f"{name}_token_id"]) for name in ("boi", "eoi"))
        return Layout(opener + text_of(self.token) * rows + closer, rows, {"max_soft_tokens": budget})


class Gemma4Unified(Gemma4):
    """Its own processor needs torchvision. It only merges Gemma 4's patches, so larger ones do the same."""

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        layout = super().layout(width, height, most_tokens, text_of)
        return layout._replace(options={**layout.options, "patch_size": self._side, "pooling_kernel_size": 1})


class Qwen(Vision):
    processor_class = "Qwen2VLImageProcessorPil"

    def inline(self, text_of: TokenText) -> str:
        start, end = (self.config[f"vision_{name}_token_id"] for name in ("start", "end"))
        return "".join(map(text_of, (start, self.marker, end)))

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        settings, pixels = self.image_processor, width * height
        side, size = settings["patch_size"] * settings["merge_size"], settings.get("size") or {}
        most = min(settings.get("max_pixels") or size["longest_edge"], most_tokens * side**2)
        least = min(settings.get("min_pixels") or size["shortest_edge"], most)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(pixels / most)
            rows, columns = (max(1, math.floor(each / shrink / side)) for each in (height, width))
        elif rows * columns * side**2 < least:
            rows, columns = (math.ceil(each * math.sqrt(least / pixels) / side) for each in (height, width))
        options = {"size": {"shortest_edge": least, "longest_edge": most}}
        return Layout(text_of(self.token) * (rows * columns), rows * columns, options, (rows, columns))


class Mistral3(Vision):
    processor_class = "PixtralImageProcessorPil"

    def layout(self, width: int, height: int, most_tokens: int, text_of: TokenText) -> Layout:
        side = self.config["vision_config"].get("patch_size", 14) * self.config.get("spatial_merge_size", 2)
        edge = min(self.image_processor["size"]["longest_edge"], side * math.isqrt(most_tokens))
        shrink = max(height / edge, width / edge, 1)
        rows, columns = (math.ceil(math.floor(each / shrink) / side) for each in (height, width))
        text = "[IMG_BREAK]".join([text_of(self.token) * columns] * rows) + "[IMG_END]"
        return Layout(text, rows * columns, {"size": {"longest_edge": edge}, "patch_size": side})


FAMILIES: Mapping[str, type[Vision]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVlm,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "mistral3": Mistral3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
}


def read_vision(path: Path) -> Vision | None:
    """None unless the folder has the configs of a model that sees, and of its processor."""
    if not path.is_dir():
        return None
    config, processor = (
        read_json(path / name, required=False) for name in ("config.json", "processor_config.json")
    )
    image_processor = processor.get("image_processor") or read_json(
        path / "preprocessor_config.json", required=False
    )
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None or not image_processor or config.get("vision_config") is None:
        return None
    try:
        vision = family(config, processor, image_processor)
        vision.layout(1, 1, 1, str)
    except KeyError:  # its text is still served
        return None
    return vision
