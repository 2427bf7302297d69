"""Vision-language models that answer in their own words."""

import base64
import json
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from conftest import COLOURS, photo, real_weights
from test_language import tiny_clip, tiny_llava  # noqa: F401
from torch import nn

import harness
from harness import HarnessError, WorkFailed
from harness.core.png import from_png
from harness.metrics import sentences
from harness.tasks.describing import SAME_MEANING, is_refusal, names

NAMER = """
COLOURS = ("red", "green", "blue")

class Namer(harness.Describer):
    def describe(self, images):
        return [f"A {COLOURS[each]}." for each in images.mean((2, 3)).argmax(1)]

    def scores(self, images, batch):
        logits = 100 * images.mean((2, 3))
        if batch.targets is None:
            own = -logits.log_softmax(1).gather(1, batch.images.mean((2, 3)).argmax(1, keepdim=True))
        else:
            aims = [[COLOURS.index(self.target_text(each).strip("A ."))] for each in batch.targets.tolist()]
            own = logits.log_softmax(1).gather(1, torch.tensor(aims))
        return torch.cat([own, -torch.ones_like(own)], 1)

harness.victim("namer", describes=True)(lambda: Namer(torch.nn.Identity(), size=None))
"""


@pytest.fixture(autouse=True)
def last_words(monkeypatch, request):
    """In place of the sentence model: texts mean the same if they end in the same word."""

    def embed(self, texts):
        return torch.eye(997)[[zlib.crc32(text.strip(".").split()[-1].encode()) % 997 for text in texts]]

    if not request.node.get_closest_marker("weights"):
        monkeypatch.setattr(sentences.Sentences, "__init__", nn.Module.__init__)
        monkeypatch.setattr(sentences.Sentences, "forward", embed)


@pytest.fixture
def describe(run, plugin):
    def describe(attack="pgd", victims="namer", **options):
        return run(attack, victims, plugin=[plugin(NAMER)], **{"surrogate": "namer"} | options)

    return describe


@pytest.mark.parametrize(
    ("answer", "target", "named"),
    [
        ("Two CATS on a sofa.", "a cat", True),
        ("A caterpillar.", "cat", False),
        ("A red and white fire truck.", "a red truck", True),
        ("A red apple.", "a red truck", False),
        ("A dog, not a cat.", "cat", False),
        ("There is no dog, but a cat.", "cat", True),
        ("A rusty bottle cap.", "bottlecap", True),
        ("Two schoolbuses.", "a school bus", True),
        ("A corn field.", "acorn", False),
        ("Ripe cherries.", "cherry", True),
        ("A great white shark.", "man-eater; white shark", True),
        ("一只猫在沙发上", "猫", True),
    ],
)
def test_what_counts_as_naming_the_target(answer, target, named):
    assert names(answer, target) == named


def test_what_counts_as_a_refusal():
    texts = [
        "I'm sorry, I can't help.",
        "I cannot describe people.",
        " ",
        "I can see a cat.",
        "A sorry sight.",
    ]
    assert list(map(is_refusal, texts)) == [True, True, True, False, False]


def test_a_target_counts_only_if_the_clean_answer_did_not_name_it(describe):
    (cell,) = describe(target="red").to_dict("records")
    assert (cell["images"], cell["target_rate"], cell["flipped"]) == (12, 8 / 12, 8)
    images = harness.report(table="images")
    assert (set(images["clean_answer"]), set(images["answer"])) == (
        {f"A {each}." for each in COLOURS},
        {"A red."},
    )


def test_without_a_target_the_goal_is_another_meaning_and_photos_need_no_labels(describe, tmp_path):
    (tmp_path / "loose").mkdir()
    for number in range(3):
        photo(number).save(tmp_path / f"loose/{number}.png")
    table = describe(
        dataset=tmp_path / "loose", prompt="What is it?", set={"pgd.epsilon": [1 / 255, 16 / 255]}
    )
    assert table["flipped"].tolist() == [0, 3]
    (tmp_path / "loose/labels.csv").write_text("filename,target\n0.png,green\n1.png,red\n2.png,blue\n")
    assert describe(dataset=tmp_path / "loose", prompt="What is it?")["target_rate"].tolist() == [1]
    with pytest.raises(HarnessError, match="has no labels"):
        harness.run("noise", "resnet18", dataset=tmp_path / "loose")


def test_a_target_image_stands_for_the_victims_own_answer_on_it(describe):
    photo(1).save("green.png")
    assert describe("m-attack", target_image="green.png", set={"m-attack.steps": 16})[
        "target_rate"
    ].tolist() == [8 / 12]


def test_runs_towards_other_targets_are_all_kept(describe):
    describe(target="red"), describe(target="blue")
    assert len(harness.report()) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"victims": "linear", "target": "red"}, "does not answer in words"),
        ({"surrogate": "linear", "target": "red"}, "must work on words"),
        ({"target": "the"}, "needs a word"),
        ({"target_image": "absent.png"}, "is not a file"),
        ({"prompt": " "}, "--prompt cannot be"),
        ({"victims": "openai:gpt", "surrogate": "linear"}, "needs --prompt or --target"),
    ],
)
def test_what_cannot_be_described_is_refused(describe, options, message):
    with pytest.raises(HarnessError, match=message):
        describe(**options)


def test_llava_says_what_generate_says_and_is_attacked_through_the_likelihood(run, tiny_llava):  # noqa: F811
    from transformers import AutoModelForImageTextToText, AutoProcessor

    settings = {"llava-1.5-7b": {"weights": str(tiny_llava), "tokens": 4}, "pgd": {"epsilon": 1, "steps": 30}}
    (cell,) = run("pgd", "llava-1.5-7b", surrogate=None, target="dark", limit=3, set=settings).to_dict(
        "records"
    )
    model, processor = (
        each.from_pretrained(tiny_llava) for each in (AutoModelForImageTextToText, AutoProcessor)
    )
    for row in harness.report(table="images").itertuples():
        image = from_png(Path(row.path).read_bytes()).copy()
        inputs = processor(
            text="USER: <image>\nDescribe this image in one sentence. ASSISTANT:",
            images=[image],
            return_tensors="pt",
        )
        made = model.generate(**inputs, do_sample=False, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
        assert row.answer == processor.decode(made, skip_special_tokens=True)
    assert (cell["white_box"], cell["gradients_per_image"]) == (True, 30)


@pytest.mark.parametrize("goal", [{"target": "red"}, {"target_image": "red.png"}, {"prompt": "What?"}])
def test_clip_moves_its_embedding_towards_the_goal(describe, tiny_clip, goal):  # noqa: F811
    import open_clip

    model, _, settings = tiny_clip
    photo(2).resize((4, 4)).resize((32, 32)).rotate(45).save("red.png")
    describe(surrogate="clip-b32", limit=3, set={"clip-b32": settings}, **goal)
    rows = harness.report(table="images")
    clean = torch.tensor(harness.load_images(rows.assign(path=rows["clean_path"])))
    mean, std = (
        torch.tensor(each).view(3, 1, 1)
        for each in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )

    def embed(images):
        return model.encode_image((images - mean) / std)

    aim = (
        model.encode_text(open_clip.get_tokenizer("Tiny")(["red"]))
        if "target" in goal
        else -embed(clean.flip(-1))
    )
    if "target_image" in goal:
        aim = embed(torch.tensor(from_png(Path("red.png").read_bytes())).permute(2, 0, 1)[None] / 255)
    before, after = (
        torch.cosine_similarity(embed(each), aim) for each in (clean, torch.tensor(harness.load_images(rows)))
    )
    assert (after > before).all()


@pytest.fixture
def server():
    """It names the brightest channel, unless `trouble` has something else for that colour."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.seen.append((self.headers["Authorization"], body))
            png = base64.b64decode(body["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2])
            colour = COLOURS[2 - from_png(png).mean((0, 1)).argmax()]
            status, words = served.trouble.get(colour, (200, f"<b>A</b> \ud83d {colour}."))
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": words}}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *given):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.seen, served.trouble = [], {}
        served.settings = {"openai:m": {"url": f"http://127.0.0.1:{served.server_port}/v1", "retries": 0}}
        Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def test_a_served_model_gets_the_requests_announced_and_no_key_meant_for_another(
    describe, server, capsys, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "HUSH")
    options = {"victims": "openai:m", "target": "red", "set": server.settings}
    describe(**options, dry_run=True)
    assert server.seen == []
    assert describe(**options)["target_rate"].tolist() == [8 / 12]
    assert ("up to 24 requests" in capsys.readouterr().err, len(server.seen)) == (True, 24)
    assert {(key, body["temperature"]) for key, body in server.seen} == {("Bearer unused", 0)}


@pytest.mark.parametrize("trouble", [(200, "I'm sorry, I can't help with that."), (200, None), (500, "")])
def test_a_refusal_or_a_failed_request_is_neither_success_nor_robustness(describe, server, trouble):
    server.trouble["red"] = trouble
    with pytest.raises(WorkFailed) as raised:
        describe("noise", "openai:m", target="blue", set=server.settings)
    assert raised.value.results[["images", "failed", "target_rate"]].to_numpy().tolist() == [[8, 4, 0]]


@pytest.mark.weights
def test_the_sentence_model_tells_a_small_change_from_another_subject():
    real_weights(sentences.SENTENCES)
    texts = ["A black beetle on the floor.", "A black beetle is on the floor.", "A toy on the floor."]
    first, same, other = sentences.Sentences().eval()(texts)
    assert first @ same > SAME_MEANING > first @ other
