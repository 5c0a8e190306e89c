"""From a row with images to its tokens: the formats, the processor's own ids, and the refusals."""

import base64
import io
import json
import shutil
import threading
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

import objectives_core as oc
from objectives_core.cli.preview import build_preview, render_preview
from objectives_core.config.settings import DataSettings, EvalSettings
from objectives_core.contract.tokens import sequences_of
from objectives_core.data.cache_size import clear_cache
from objectives_core.data.encoder import Encoder
from objectives_core.data.images import files, slots
from objectives_core.data.images.reader import ImageReader
from objectives_core.data.replies import encode_row
from objectives_core.training.console import Console
from objectives_core.training.run_spec import Process, RunSpec
from tiny import CHATML, assistant, user
from tiny_vlm import FAMILIES, make_vlm, own_processor, picture

IMAGE = {"type": "image"}
RED, BLUE = picture(1), picture(2, (32, 8))


def text(words):
    return {"type": "text", "text": words}


def chat(*parts, reply="A"):
    return [user(list(parts)), assistant([text(reply)])]


def png(image):
    return files.as_png(image)


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return cache(lambda family="idefics3": make_vlm(family, tmp_path_factory.mktemp(family)))


def resolve(model, objective="sft", kind=DataSettings, **options):
    return RunSpec.resolve(
        objective, kind.of(model=model, data=None, **options), Process(Console())
    )


def read(model, data, objective="sft", **options):
    dataset = resolve(model, objective, **options).read(data)
    return dataset.batch(range(len(dataset)), "cpu")


def only(model, data, **options):
    (sequence,) = sequences_of(read(model, data, **options).completion)
    return sequence


def looks(sequence):
    """Return all that the model is given, whichever file the pixels are in."""
    pixels = [files.open_image(x.path, x.digest).tobytes() for x in sequence.images]
    return sequence.ids.tolist(), sequence.scored.tolist(), pixels


def own_inputs(processor, messages, **options):
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_pixels_are_those_of_the_models_processor(vlm, family):
    first, second = ({"type": "image", "image": image} for image in (RED, BLUE))
    messages = chat(first, text("\nQ"), reply="one") + chat(text("and\n"), second, reply="two")
    own, spec = own_processor(vlm(family)), resolve(vlm(family))
    rows = [{"messages": messages}, {"messages": chat(text("Q"))}]
    sequence, plain = sequences_of(spec.read(rows).batch([0, 1], "cpu").completion)
    assert sequence.ids.tolist() == own_inputs(own, messages)["input_ids"][0].tolist()
    assert plain.ids.tolist() == own_inputs(own, rows[1]["messages"])["input_ids"][0].tolist()
    assert spec.tokenizer.decode(sequence.targets) == "one</s>\ntwo</s>\n"
    assert spec.models["policy"].needs.images
    spans = [sequence.ids[image.start : image.end] for image in sequence.images]
    assert all(span[0] == span[-1] == 3 for span in spans)
    assert sum((span == 3).sum() for span in spans) == (sequence.ids == 3).sum()
    expected = own_inputs(own, chat(second))
    pixels = spec.processor.pixels(sequence.images[1])
    assert "pixel_values" in pixels
    assert all(torch.equal(value, expected[name]) for name, value in pixels.items())

    whole = only(vlm(family), [{"messages": chat(text("a"), first, text("b"))}], train_on="all")
    scored = spec.tokenizer.decode(whole.targets)
    assert scored.endswith("user\nab</s>\n<im>assistant\nA</s>\n")


@pytest.mark.real_model
def test_ids_are_those_of_smolvlms_processor():
    from transformers import AutoProcessor

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    size = {"longest_edge": 1024}
    messages = chat({"type": "image", "image": BLUE}, text("Which colour?"), reply="Blue.")
    sequence = only(name, [{"messages": messages}], processor_option={"size": size})
    own = AutoProcessor.from_pretrained(name, size=size)
    assert sequence.ids.tolist() == own_inputs(own, messages)["input_ids"][0].tolist()
    assert own.decode(sequence.targets) == " Blue.<end_of_utterance>\n"


def test_every_format_gives_the_same_sequence(vlm, tmp_path):
    (tmp_path / "pictures").mkdir()
    RED.save(path := tmp_path / "pictures" / "red.png")
    encoded = base64.b64encode(png(RED)).decode()
    url, typed = f"data:image/png;base64,{encoded}", chat(IMAGE, text("Q"))
    sharegpt = [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}]
    parts = [
        {"type": "image", "path": "pictures/red.png"},
        {"type": "image", "url": path.as_uri()},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image", "source": {"type": "base64", "data": encoded}},
        {"image": "pictures/red.png"},
    ]
    rows = [
        {"messages": typed, "images": ["pictures/red.png"]},
        {"messages": chat(IMAGE | {"index": 0, "text": None}, text("Q")), "images": [url]},
        {"messages": [user("Q"), assistant("A")], "image": str(path)},
        {"conversations": sharegpt, "images": '["pictures/red.png"]'},
        {"conversations": sharegpt, "images": "['pictures/red.png']"},
        {"messages": [user("Q") | {"images": [encoded]}, assistant("A")]},
        *({"messages": chat(part, text("Q"))} for part in parts),
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = datasets.Dataset.from_list([{"messages": typed, "images": [RED]}])
    table.to_parquet(tmp_path / "rows.parquet")
    in_memory = [{"messages": typed, "image": image} for image in (RED, png(RED), path)]
    sources = [str(tmp_path / "rows.jsonl"), str(tmp_path / "rows.parquet"), table, in_memory]
    found = sequences_of(read(vlm(), sources).completion)
    assert len(found) == len(rows) + 5
    assert all(looks(sequence) == looks(found[0]) for sequence in found)
    assert looks(found[0])[2] == [RED.tobytes()]
    assert found[0].images[0].path == str(path)
    renamed = only(vlm(), [{"messages": typed, "photo": RED}], column={"image": "photo"})
    assert looks(renamed) == looks(found[0])
    assert not only(vlm(), rows[2:3], column={"images": ""}).images


def test_paths_are_relative_to_each_rows_own_file(vlm, tmp_path):
    for name, image in (("a", RED), ("b", BLUE)):
        (folder := tmp_path / name).mkdir()
        image.save(folder / "0.png")
        (folder / "rows.json").write_text(json.dumps({"text": "A", "image": "0.png"}))
    found = sequences_of(read(vlm(), str(tmp_path)).completion)
    assert [looks(sequence)[2] for sequence in found] == [[RED.tobytes()], [BLUE.tobytes()]]


def test_an_image_folder_is_read_and_other_columns_of_images_are_reported(vlm, tmp_path, capsys):
    (folder := tmp_path / "train").mkdir()
    RED.save(folder / "0.png")
    (folder / "metadata.jsonl").write_text(json.dumps(row := {"text": "A", "file_name": "0.png"}))
    assert looks(only(vlm(), str(tmp_path)))[2] == [RED.tobytes()]
    assert not only(vlm(), [row]).images
    assert "pass --column images=file_name" in capsys.readouterr().err
    named = only(vlm(), [row], column={"images": "file_name"}, image_folder=folder)
    assert looks(named)[2] == [RED.tobytes()]


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]])
def test_a_rejected_reply_may_have_its_own_images(vlm, prompt):
    row = {"prompt": prompt, "chosen": "A", "rejected": "A", "image": RED}
    batch = read(vlm(), [row | {"rejected_images": [BLUE]}], "dpo-sigmoid")
    assert batch.chosen.tolist() == batch.rejected.tolist()
    for field, image in ((batch.chosen, RED), (batch.rejected, BLUE)):
        assert looks(*sequences_of(field))[2] == [image.tobytes()]


def test_separate_texts_get_the_images_that_they_mark(vlm):
    def shown(query, positive, *images):
        batch = read(vlm(), [{"query": query, "positive": positive, "images": images}], "infonce")
        return [looks(*sequences_of(field))[2] for field in (batch.anchor, batch.positive)]

    red, blue = [RED.tobytes()], [BLUE.tobytes()]
    assert shown("a", "<image>b", RED) == [[], red]
    assert shown("<image>a", "<image>b", RED) == [red, red]
    assert shown(chat(IMAGE), "<image>b", RED, BLUE) == [red, blue]
    with pytest.raises(oc.UsageError, match="could belong to 'anchor' or 'positive'"):
        shown("a", "b", RED)


def test_a_from_row_that_builds_a_new_row_keeps_the_images(vlm):
    class Questions(oc.Demonstrations):
        @classmethod
        def from_row(cls, row):
            return {"prompt": row["q"], "completion": "A"}

    class Asked(type(oc.get("sft"))):
        name, schema = "asked", Questions

    found = read(vlm(), [{"q": "Q", "image": x} for x in (RED, BLUE)], Asked()).completion
    assert [looks(x)[2] for x in sequences_of(found)] == [[RED.tobytes()], [BLUE.tobytes()]]


@pytest.mark.parametrize("turn", [user([{"image": RED}, text("Q")]), user("Q") | {"images": [RED]}])
def test_a_second_prompt_keeps_the_images(vlm, turn):
    batch = read(vlm(), [{"prompt": [turn], "privileged_context": "A"}], "sdft")
    assert looks(*sequences_of(batch.teacher_prompt))[2] == [RED.tobytes()]


def test_rows_with_missing_images_are_skipped_for_one_reason(vlm, capsys):
    read(vlm(), [{"text": "A", "image": x} for x in (RED, "a.png", "b.png")], skip_bad_rows=True)
    assert "2 of 3 rows dropped: an image cannot be read" in capsys.readouterr().err


def test_plain_text_and_a_text_only_template_get_the_models_own_tokens(vlm):
    model, slot = vlm("qwen3_vl"), "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    decode = AutoTokenizer.from_pretrained(model).decode
    document = only(model, [{"text": "ab<image>c", "image": RED}])
    assert (decode(document.ids), decode(document.targets)) == (f"ab{slot}c</s>", "bc</s>")
    pair = only(model, [{"prompt": "Q", "completion": "A", "image": RED}])
    assert (decode(pair.ids), decode(pair.targets)) == (f"{slot}QA</s>", "A</s>")
    row = {"messages": chat(IMAGE, text("Q")), "image": RED}
    other = only(vlm("llava"), [row], chat_template=CHATML)
    assert looks(other) == looks(only(vlm("llava"), [row]))


def test_a_long_conversation_keeps_its_images_in_order(vlm):
    images = [picture(seed) for seed in range(8)]
    sequence = only(vlm("gemma3"), [{"messages": chat(IMAGE) * 8, "images": images}])
    assert looks(sequence)[2] == [image.tobytes() for image in images]
    assert AutoTokenizer.from_pretrained(vlm("gemma3")).decode(sequence.targets).count("A") == 8


def test_a_pair_shares_its_prompt_only_as_far_as_its_images_agree(vlm):
    row = {"prompt": [user("Q")], "chosen": "yes", "rejected": "no", "image": RED}
    batch = read(vlm(), [row], "dpo-sigmoid")
    (prompt,), (chosen,), (rejected,) = map(
        sequences_of, (batch.prompt, batch.chosen, batch.rejected)
    )
    assert len(prompt.images) == 1
    assert prompt.images == chosen.images == rejected.images
    sides = [chat({"type": "image", "image": picture(seed)}, text("Q")) for seed in (1, 2)]
    batch = read(vlm(), [{"chosen": sides[0], "rejected": sides[1]}], "dpo-sigmoid")
    (prompt,), (chosen,), (rejected,) = map(
        sequences_of, (batch.prompt, batch.chosen, batch.rejected)
    )
    assert 3 not in prompt.ids
    assert chosen.images[0].digest != rejected.images[0].digest
    assert len(chosen.scored) == len(rejected.scored) == len("A..")


def test_no_cut_goes_through_an_image_and_the_default_length_makes_room(vlm):
    rows = [{"messages": chat(IMAGE) * 2, "images": [RED, RED]}]
    first, second = only(vlm(), rows).images
    cut = only(vlm(), rows, max_length=second.start + 2)
    assert cut.images == (first,)
    assert len(cut.ids) == cut.scored[-1] + 1 < second.start
    spec, rows = resolve(vlm()), [{"messages": chat(IMAGE, reply="a" * 2000), "image": RED}]
    (long,) = sequences_of(spec.read(rows).batch([0], "cpu").completion)
    assert len(long.ids) == spec.max_length == 1024 + first.end - first.start


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_images_read_as_they_look():
    def pixels(data):
        return np.asarray(files.as_rgb(files.decode(data)))

    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(pixels(saved(BLUE, exif=exif)), np.rot90(np.asarray(BLUE), -1))
    assert pixels(saved(Image.new("RGBA", (2, 2), (0, 0, 255, 0))))[0, 0].tolist() == [255] * 3
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 9, 8, 7])
    palette.putpixel((1, 0), 1)
    assert pixels(saved(palette, transparency=0))[0].tolist() == [[255] * 3, [9, 8, 7]]
    deep = Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16))
    assert pixels(saved(deep))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"image": "missing.png"}, "missing.png cannot be read: No such file.*--image-folder"),
        ({"images": [RED, None]}, "in entry 2 of 'images', an image must be"),
        ({"image": b"no image"}, "is not an image"),
        ({"image": png(RED)[:200]}, "is damaged"),
        ({"image": 7}, "must be a path"),
        ({"image": Image.new("1", (9000, 9000))}, "80 million pixels"),
        ({"image": Image.new("L", (1, 300))}, "200 times"),
        ({"images": [RED, RED]}, "2 images .* but 1 image part"),
        ({}, "0 images .* but 1 image part"),
        ({"messages": [user("<image><image>"), assistant("A")], "image": RED}, "but 2 image parts"),
        ({"messages": [user("<image>"), assistant("A")]}, "image token <image> with no image"),
        ({"messages": chat(IMAGE, text("<image>")), "image": RED}, "<image> with no image"),
        ({"messages": [user("Q"), assistant([IMAGE])], "image": RED}, "assistant's message"),
        ({"messages": chat(IMAGE | {"image": RED}), "image": BLUE}, "would not be seen"),
        ({"messages": chat({"type": "video", "path": "a.mp4"})}, "part of type 'video'"),
        ({"image": RED, "audio": "a.wav"}, "audio cannot be read"),
        ({"messages": None, "input_ids": [9, 9], "image": RED}, "token ids cannot have images"),
    ],
)
def test_a_bad_row_is_named(vlm, row, problem):
    rows = [{"messages": chat(text("Q"))}, {"messages": chat(IMAGE)} | row]
    with pytest.raises(oc.UsageError, match=f"row 2: .*{problem}"):
        read(vlm(), rows)


def test_a_model_that_cannot_see_is_refused(vlm, model_folder):
    rows = [{"prompt": [user([IMAGE])], "chosen": "a", "rejected": "b", "image": RED}]
    with pytest.raises(oc.UsageError, match=r"row 1: .*reads only text"):
        read(model_folder, rows, "dpo-sigmoid")
    blind = AutoTokenizer.from_pretrained(vlm())
    with pytest.raises(oc.UsageError, match=r"which the reference, .* cannot be shown"):
        read(vlm(), rows, "dpo-sigmoid", kind=EvalSettings, reference=(model_folder, blind))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llava", {"image_mean": [0.1, 0.2, 0.3]}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 4096}}),
    ],
)
def test_a_reference_that_expects_other_pixels_is_refused(family, change, vlm, tmp_path):
    def read_with(reference, **options):
        rows = [{"prompt": [user([IMAGE])], "chosen": "a", "rejected": "b", "image": RED}]
        read(vlm(family), rows, "dpo-sigmoid", kind=EvalSettings, reference=reference, **options)

    other = shutil.copytree(vlm(family), tmp_path / "other")
    changed = resolve(vlm(family), processor_option=change).processor
    read_with(other)
    read_with(other, tokenizer=changed.hf)
    changed.save(other)
    with pytest.raises(oc.UsageError, match=f"reference, .* differs: {next(iter(change))} is"):
        read_with(other)
    read_with(other, processor_option=change)


def test_a_url_is_fetched_only_if_asked(vlm, model_folder, tmp_path):
    RED.save(tmp_path / "red.png")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/red.png"
        table = datasets.Dataset.from_list([{"text": "A", "image": url}])
        table = table.cast_column("image", datasets.Image())
        for data in (table, table.to_iterable_dataset()):
            with pytest.raises(oc.UsageError, match="--fetch-images"):
                resolve(vlm()).read(data, rows_needed=1)
        assert not only(model_folder, {"dataset": table, "columns": ["text", "image"]}).images
        assert not asked
        assert table.features["image"].decode
        assert looks(only(vlm(), table, fetch_images=True))[2] == [RED.tobytes()]
        with pytest.raises(oc.UsageError, match=r"row 1: .*did not download.*404"):
            read(vlm(), [{"text": "A", "image": url + " é"}], fetch_images=True)
        server.shutdown()


def test_the_cache_and_the_fingerprint_follow_content_not_paths(vlm, tmp_path):
    def dataset(name, image=None, **options):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        if image:
            image.save(folder / "0.png")
        (folder / "rows.json").write_text(json.dumps({"text": "A", "image": str(folder / "0.png")}))
        return resolve(vlm(), **options).read(str(folder / "rows.json"))

    first = dataset("a", RED)
    assert dataset("b", RED).fingerprint == first.fingerprint
    assert dataset("a", processor_option={"do_normalize": False}).fingerprint != first.fingerprint
    [(path, digest)] = first.row_images(0)
    changed = dataset("a", picture(5))
    assert changed.fingerprint != first.fingerprint
    assert changed.row_images(0) != first.row_images(0)
    with pytest.raises(oc.TrainingError, match="has changed"):
        files.open_image(path, digest)


def test_a_stored_image_outlasts_eviction_and_comes_back_at_its_path(vlm, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table = datasets.Dataset.from_list([{"text": "A", "image": RED}])
    table.to_parquet(file := str(tmp_path / "rows.parquet"))
    resolve(vlm()).read(file)
    dataset = resolve(vlm()).read(file)  # From the cache.
    [(path, _)] = dataset.row_images(0)
    assert "in use" in clear_cache()
    assert Path(path).exists()
    del dataset
    assert "in use" not in clear_cache()
    assert not Path(path).exists()
    assert resolve(vlm()).read(file).row_images(0)[0][0] == path
    Path(path).unlink()
    resolve(vlm()).read(file)
    assert Path(path).exists()


def test_a_stream_must_show_an_image_before_the_model_loads(vlm):
    rows = [{"text": "A"}, {"text": "B", "image": RED}]
    dataset = resolve(vlm(), stream=True).read(rows, rows_needed=2, window=1)
    with pytest.raises(oc.UsageError, match="first image after row 1"):
        list(dataset.later_windows(0))
    dataset = resolve(vlm(), stream=True).read(rows[1:] * 2, rows_needed=2, window=1)
    assert dataset.row_images(int(next(dataset.later_windows(0))[0]))


def test_rewards_get_pil_images_and_a_prompt_without_sources(vlm):
    def reward(completions, images, **_):
        return [0] * len(completions)

    def dataset():
        rows = [
            {"prompt": [user([{"type": "image", "image": BLUE.copy()}, text("Q")])]},
            {"prompt": [user("Q")], "image": RED.copy()},
            {"prompt": [user("Q")]},
        ]
        return resolve(vlm(), "grpo", EvalSettings, reward=reward).read(rows)

    (first, inline), (second, column), (_, none) = dataset().raw_rows([0, 1, 2])
    assert first == second == [user([IMAGE, text("Q")])]
    assert [image.tobytes() for image in inline["images"]] == [BLUE.tobytes()]
    assert column["image"].tobytes() == column["images"][0].tobytes() == RED.tobytes()
    assert (none["images"], none["image"]) == ([], None)
    assert dataset().fingerprint == dataset().fingerprint

    spec, held = resolve(vlm()), dataset()
    (placed,) = sequences_of(held.batch([0], "cpu").prompt)
    encoder = Encoder(spec.tokenizer, images=ImageReader(spec.processor, columns=()))
    again, _ = encode_row(
        encoder, slots.in_raw_prompt(first, inline, placed.images), [], inline, print
    )
    assert (again.ids.tolist(), again.images) == (placed.ids.tolist(), placed.images)


def test_options_reach_the_processor_and_are_saved(vlm, tmp_path):
    rows = [{"text": "A", "image": picture(0, (32, 32))}]
    spec = resolve(vlm("qwen2_5_vl"), processor_option=["max_pixels=256"])
    (sequence,) = sequences_of(spec.read(rows).batch([0], "cpu").completion)
    assert (sequence.ids == 3).sum() == 4 < (only(vlm("qwen2_5_vl"), rows).ids == 3).sum()
    spec.processor.save(tmp_path)
    again = own_processor(tmp_path)
    assert again.image_processor.size["longest_edge"] == 256
    assert looks(only(vlm("qwen2_5_vl"), rows, tokenizer=again)) == looks(sequence)
    assert looks(only((vlm("qwen2_5_vl"), again), rows)) == looks(sequence)
    with pytest.raises(oc.UsageError, match="has no 'max_pixel'"):
        read(vlm("qwen2_5_vl"), rows, processor_option=["max_pixel=1"], skip_bad_rows=True)
    with pytest.raises(oc.UsageError, match=r"--processor-option: .*do_resize"):
        read(vlm("qwen2_5_vl"), rows, processor_option=["do_resize=never"])
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    wide = only(vlm("gemma3"), [{"text": "A", "image": BLUE}], processor_option=crops)
    assert (wide.ids == 3).sum() == 4 * 5


def test_the_processors_template_is_used_and_text_needs_no_processor(vlm, tmp_path):
    folder = Path(make_vlm("llava", tmp_path))
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    spec = resolve(str(folder))
    assert spec.tokenizer.chat_template == template
    assert not spec.read([{"messages": chat(text("Q"))}]).has_images
    assert "hf" not in vars(spec.processor)
    assert not spec.models["policy"].needs.images


def test_generate_refuses_an_image_that_cannot_be_shown(vlm, model_folder):
    with pytest.raises(oc.UsageError, match="reads only text"):
        oc.generate(model=model_folder, prompt="Q", image=RED)
    with pytest.raises(oc.UsageError, match=r"--image: .*missing\.png cannot be read"):
        oc.generate(model=vlm(), prompt="Q", image=[RED, "missing.png"])


def test_preview_shows_where_an_image_stands(vlm, tmp_path):
    RED.save(path := tmp_path / "red.png")
    rows = [{"messages": chat(text("a"), IMAGE, text("b")), "image": path}]
    shown = render_preview(build_preview("sft", {"model": vlm("llava"), "data": rows}, 1))
    assert f"⟨image {path}: 4 tokens⟩" in shown
    assert "<image>" not in shown
