"""SmolVLM in its own words: judging against a plain loop over `generate`, and behind a loopback server."""

import argparse
import base64
import json
import tempfile
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import harness
from harness import registry
from harness.core.goal import DEFAULT_PROMPT, Goal
from harness.core.png import from_png
from harness.data.selection import View, select
from harness.engine.loader import Loader
from harness.models.hardware import Hardware
from harness.pixels import from_bytes
from harness.planning.settings import Configurator

VICTIM, SIDE, TOKENS = "smolvlm-256m", 512, 48


def plain_model():
    """With the image unsplit, as the harness shows it, and already at the encoder's size."""
    weights = registry.find("victim", VICTIM).defaults["weights"]
    processor = AutoProcessor.from_pretrained(weights, do_image_splitting=False, size={"longest_edge": SIDE})
    model = AutoModelForImageTextToText.from_pretrained(weights, dtype=torch.float32)

    def say(pixels, prompt):
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        text = processor.apply_chat_template([message], add_generation_prompt=True)
        inputs = processor(text=text, images=[pixels.copy()], return_tensors="pt")
        made = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)
        return processor.decode(made[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()

    return say


def speed(count=8):
    selection, say = select("sample", View(SIDE), limit=count), plain_model()
    photos, loader = (
        [selection.read(each)[0] for each in selection.samples],
        Loader(Hardware.choose("cpu", "fp32")),
    )
    loader.facts.goal = Goal()
    model = loader.victim(*Configurator({}, "small").settings(registry.find("victim", VICTIM)))
    started = time.process_time()
    theirs = [say(each, DEFAULT_PROMPT) for each in photos]
    between = time.process_time()
    ours = model.describe(from_bytes(photos, torch.device("cpu")))
    plain, own = between - started, time.process_time() - between
    with torch.no_grad():
        model(from_bytes(photos[:1], torch.device("cpu")))
    encoder = time.process_time() - between - own
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{plain / count:.2f} against {own / count:.2f} CPU s an image: {plain / own:.2f}×.",
        f"The image encoder alone takes {encoder:.2f}.",
        f"The same words: {same} of {count}.",
    )


def served(count=2):
    say = plain_model()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            picture, prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0][
                "content"
            ]
            words = say(
                from_png(base64.b64decode(picture["image_url"]["url"].partition(",")[2])), prompt["text"]
            )
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": words}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server, tempfile.TemporaryDirectory() as workspace:
        Thread(target=server.serve_forever, daemon=True).start()
        settings = {"openai:smol.url": f"http://127.0.0.1:{server.server_port}/v1"}
        options = {
            "prompt": DEFAULT_PROMPT,
            "size": SIDE,
            "limit": count,
            "set": settings,
            "workspace": workspace,
        }
        harness.run("noise", [VICTIM, "openai:smol"], **options)
        server.shutdown()
        answers = harness.report(workspace, table="images").groupby("image")[["clean_answer", "answer"]]
    print(f"Served and local answers are the same: {(answers.nunique() == 1).sum(axis=None)} of {2 * count}.")


PARTS = {each.__name__: each for each in (speed, served)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    registry.load_plugins()
    for name in parser.parse_args().parts:
        PARTS[name]()
