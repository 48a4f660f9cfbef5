"""transformers' image processor and vision tower, without its language model."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from model_runtime.models.files import safetensors_paths
from model_runtime.models.safetensors_source import SafetensorsSource
from model_runtime.models.vision.decoding import decode
from model_runtime.models.vision.layouts import Gemma3, Gemma4, Idefics3, Qwen, Settings, Vision
from slotwise_kernels.layers.spec import DecoderSpec, PictureSpec

_UNUSED = ("language_model", "text_model", "audio_tower", "embed_audio")
_INPUTS = ("pixel_values", "pixel_attention_mask", "image_position_ids", "image_grid_thw", "image_sizes")


class Abandoned(Exception):
    """Nobody wants the picture any more."""


class Tower:
    """Several threads may encode at once."""

    def __init__(
        self, path: Path, vision: Vision, device: torch.device, dtype: torch.dtype, threads: int
    ) -> None:
        """Raises whatever transformers does for a checkpoint that it cannot build."""
        self._vision, self._device, self._dtype, self._threads = vision, device, dtype, threads
        self._processor = getattr(transformers, vision.processor_class).from_dict(
            dict(vision.image_processor)
        )
        self._config = transformers.CONFIG_MAPPING[vision.config["model_type"]].from_pretrained(path)
        self._model = _load(path, self._config, device, dtype)
        self._running = threading.local()
        for module in self._model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(self._check_wanted)

    def describe(self, decoder: DecoderSpec) -> PictureSpec:
        """What the decoder must do with the embeddings."""
        vision, text = self._vision, self._config.get_text_config()
        if isinstance(vision, Qwen):
            pairs = len(decoder.kinds[0].frequencies)
            sections = text.rope_parameters.get(
                "mrope_section", (11, 11, 10) if "3_5" in text.model_type else (24, 20, 20)
            )
            axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
            deeper = getattr(self._config.vision_config, "deepstack_visual_indexes", None) or ()
            return PictureSpec(1 + len(deeper) * text.model_type.startswith("qwen3_vl"), axes)
        if isinstance(vision, Gemma3):
            return PictureSpec(both_ways="all", most_rows=self._config.mm_tokens_per_image)
        if isinstance(vision, Gemma4) and text.use_bidirectional_attention == "vision":
            rows, is_unified = self._processor.max_soft_tokens, "unified" in text.model_type
            return PictureSpec(both_ways="all" if is_unified else "sliding", most_rows=rows)
        return PictureSpec()

    def encode(
        self, data: bytes, options: Settings, is_wanted: Callable[[], bool]
    ) -> Iterator[NDArray[np.float32]]:
        """The embeddings [rows, levels, hidden] in pieces, each of which any thread may ask for.

        Raises BadPicture or Abandoned.
        """
        with self._working(is_wanted):
            processed = self._processor([decode(data)], return_tensors="pt", **options)
        inputs = {name: torch.as_tensor(processed[name]) for name in _INPUTS if name in processed}
        pieces = [inputs]
        if isinstance(self._vision, Idefics3):  # a tile at a time
            tiles = range(inputs["pixel_values"].shape[1])
            pieces = [{name: each[:, tile : tile + 1] for name, each in inputs.items()} for tile in tiles]
        for piece in pieces:
            with self._working(is_wanted):
                embeddings = self._features(piece)
            yield embeddings

    def _features(self, inputs: dict[str, Tensor]) -> NDArray[np.float32]:
        inputs = {
            name: each.to(self._device, self._dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }
        if "image_sizes" in inputs:  # Mistral's
            inputs["vision_feature_layer"] = self._config.vision_feature_layer
            output = self._model.get_image_features(**inputs, output_hidden_states=True, return_dict=True)
        else:
            output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([level[0] for level in levels], 1).float().cpu().numpy()

    @contextlib.contextmanager
    def _working(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """On a GPU the tower has a stream of its own, so that steps do not queue behind it."""
        self._running.is_wanted, usual = is_wanted, torch.get_num_threads()
        stream = torch.cuda.Stream() if self._device.type == "cuda" else None
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode(), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                yield
        finally:
            torch.set_num_threads(usual)

    def _check_wanted(self, module: object, inputs: object) -> None:
        if not self._running.is_wanted():
            raise Abandoned


def _load(path: Path, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=dtype)
    for name in _UNUSED:
        if hasattr(model, name):
            setattr(model, name, None)
    # Some buffers, such as rotary tables, are in no checkpoint. Initializing fills them in, and costs
    # nothing for the weights, which have no memory yet.
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()

    files = SafetensorsSource(safetensors_paths(path), quantized=True)
    stored = {_plain_name(name): name for name in files.shapes}
    tensors = {}
    for name, wanted in model.state_dict().items():
        if (found := stored.get(_plain_name(name))) is None or files.dtypes[found] not in files.FLOATS:
            raise ValueError(f"the checkpoint lacks {name} as a tensor of floats")
        tensors[name] = files.read(found).to(device, wanted.dtype)
    model.load_state_dict(tensors, assign=True)
    return model.to(device).eval()


def _plain_name(name: str) -> str:
    """Without the parts that differ by the release of transformers that wrote a checkpoint."""
    name = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    return name.replace("vision_embedder.", "embed_vision.").replace(".multimodal_embedder.", ".")
