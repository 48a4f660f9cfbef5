"""Each family that sees equals transformers, and keeps the engine's guarantees with pictures."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
from PIL import Image

from model_runtime.context import ContextPolicy
from model_runtime.engine.pictures import SequencePictures
from model_runtime.errors import InvalidRequest
from model_runtime.models.vision.layouts import Idefics3, read_vision
from model_runtime.request import Picture, Resume
from model_runtime.startup.build import start_engine
from slotwise_kernels.batch import KEPT_TURN, Chunk
from slotwise_kernels.layers.spec import PictureSpec
from tests.vision.models import MODELS, noise, process, write_seeing_model
from tests.vision.prompts import IMAGES, answer, error_against_transformers, options_for, request_with


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = folder, write_seeing_model(folder, name)
        return made[name]

    return get


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_equal_transformers(written, name, kernels):
    folder, model = written(name)
    request, prompt = request_with(folder, IMAGES)
    with closing(start_engine(options_for(folder, kernels))) as engine:
        logprobs, finish = answer(engine, request)
    assert error_against_transformers(model, folder, prompt, IMAGES, logprobs) < 1e-3
    others = [noise(*image.size, seed=7) for image in IMAGES]
    assert error_against_transformers(model, folder, prompt, others, logprobs) > 3e-3
    assert finish.prompt_tokens == len(prompt)


@pytest.mark.parametrize("name", ["idefics3", "gemma4", "mistral3", "qwen3_vl"])
def test_a_layout_has_the_processors_number_of_tokens(written, name):
    folder, chance = written(name)[0], random.Random(0)
    vision = read_vision(folder)
    for _ in range(60):
        size = chance.randint(1, 150), chance.randint(1, 150)
        layout = vision.layout(*size, chance.choice([8, 30, 4096]), str)
        if not layout.rows:
            continue
        options = {"return_row_col_info": True} if isinstance(vision, Idefics3) else {}
        found = process(folder, [Image.new("RGB", size)], **layout.options, **options)
        if name == "idefics3":
            rows, columns = int(found["rows"][0][0]), int(found["cols"][0][0])
            assert (f"<row_{rows}_col_{columns}>" in layout.text) == (rows > 0)
            assert layout.rows == 4 * (rows * columns + 1) == 4 * found["pixel_values"].shape[1]
        elif name == "gemma4":
            assert layout.rows == found["num_soft_tokens_per_image"][0]
        elif name == "mistral3":
            rows, columns = (int(side) // 8 for side in found["image_sizes"][0])
            assert (layout.rows, layout.text.count("[IMG_BREAK]")) == (rows * columns, rows - 1)
        else:
            assert layout.grid == tuple(found["image_grid_thw"][0, 1:] // 2)


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_5"])
def test_a_seed_fixes_the_answer_across_shifts_whatever_the_cache_or_the_steps(written, name):
    folder, policy = written(name)[0], ContextPolicy(48, 6, 9, long_prompts=True)
    images = [*IMAGES, noise(33, 33, seed=2)]
    request, _ = request_with(folder, images, "One{}, and two{}and also three{}Now say.", 30, context=policy)
    with closing(start_engine(options_for(folder, "cpu"))) as engine:
        cold, finish = answer(engine, request)
        warm, again = answer(engine, request)
        assert finish.shifts and again.cached_tokens > 32
        assert engine._core.encoder.encoded == 3
        other, changed = answer(
            engine,
            request_with(
                folder,
                [*IMAGES, noise(33, 33, seed=5)],
                "One{}, and two{}and also three{}Now say.",
                30,
                context=policy,
            )[0],
        )
        assert changed.cached_tokens <= request.pictures[-1].start and other != cold
    with closing(start_engine(options_for(folder, "cpu", step_tokens=100))) as engine:
        resume = Resume(0, tuple(each.token for each in cold[:11]))
        resumed, _ = answer(engine, replace(request, resume=(resume,)))
    assert cold == warm == cold[:11] + resumed


def test_the_kept_prefix_stays_next_to_the_window_when_a_picture_with_axes_is_dropped():
    picture = Picture(b"", b"", "", (range(4, 16),), {}, (3, 4))  # 12 tokens, which take 4 positions
    pictures = SequencePictures((picture,), PictureSpec(axes=(0, 1, 2)), ContextPolicy(32, 4, 14))
    pictures.describe(chunk := Chunk([0], 32, [], n_keep=4, dropped=14))
    (row,) = chunk.pictures.table
    assert list(row[:KEPT_TURN]) == [-8] * 3
    # The window is the text from 18 on, so the query is the 19th of 4 kept and 15 more tokens.
    assert 32 - 14 + row[0] + row[KEPT_TURN] == 18


def test_two_ranks_take_pictures_too(written):
    folder, model = written("qwen3_vl")
    request, prompt = request_with(folder, IMAGES)
    with closing(start_engine(options_for(folder, "reference", tensor_parallel_size=2))) as engine:
        assert error_against_transformers(model, folder, prompt, IMAGES, answer(engine, request)[0]) < 1e-3


def test_what_cannot_take_pictures_refuses_them(written, tmp_path, caplog):
    folder = written("qwen3_vl")[0]
    request, _ = request_with(folder, IMAGES)
    with (
        closing(start_engine(options_for(folder, "reference"))) as engine,
        pytest.raises(InvalidRequest, match="Self-Extend"),
    ):
        engine.check(replace(request, context=replace(request.context, group=2, neighbours=8)))
    with closing(start_engine(options_for(folder, "reference", images=False))) as engine:
        assert engine._core.encoder is None
        with pytest.raises(InvalidRequest, match="text only"):
            engine.check(request)
