"""CLIP as a zero-shot classifier over the dataset's class names, through open_clip."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import torch
from torch import Tensor, nn

import harness
from harness.core.keys import digest
from harness.core.weights import cache_folder, file_in

_FILE = "open_clip_model.safetensors"


def zero_shot(
    classes: Sequence[str] | None,
    goal: harness.Goal | None,
    *,
    architecture: str,
    tag: str,
    weights: Annotated[Path, harness.Weights(_FILE)],
    templates: Literal["single", "simple", "openai"] = "single",
) -> harness.Model:
    """CLIP's image tower against the embeddings of the class names.

    `templates` is "a photo of a {name}." alone, or open_clip's sets of 7 or 80. Two ImageNet
    names, missile and sunglasses, occur twice, so those classes tie.
    Under --prompt or --target it is a surrogate, whose embedding is moved towards the target's.
    """
    import open_clip

    file = file_in(weights, _FILE)
    config = open_clip.get_pretrained_cfg(architecture, tag)
    # OpenAI's weights need QuickGELU, and open_clip only warns if the architecture's name lacks it.
    model = open_clip.create_model(
        architecture, str(file), force_quick_gelu=config.get("quick_gelu", False)
    ).eval()
    preprocessing = {
        "size": model.visual.image_size,
        "mean": config.get("mean") or open_clip.OPENAI_DATASET_MEAN,
        "std": config.get("std") or open_clip.OPENAI_DATASET_STD,
        "interpolation": config.get("interpolation") or "bicubic",
    }
    if goal:
        return _Matching(model, open_clip.get_tokenizer(architecture), **preprocessing)
    names = [name.replace("_", " ") for name in classes] if classes else list(open_clip.IMAGENET_CLASSNAMES)
    phrases = {
        "single": ["a photo of a {}."],
        "simple": open_clip.SIMPLE_IMAGENET_TEMPLATES,
        "openai": open_clip.OPENAI_IMAGENET_TEMPLATES,
    }
    # Embedding 1,000 names takes ten seconds on a CPU, for each template.
    version = (str(file.resolve()), file.stat().st_mtime_ns, file.stat().st_size)
    cached = cache_folder() / f"clip-text-{digest(architecture, tag, version, names, templates)}.pt"
    if not cached.exists():
        texts = open_clip.build_zero_shot_classifier(
            partial(_unpadded, model), open_clip.get_tokenizer(architecture), names, phrases[templates]
        )
        cached.parent.mkdir(parents=True, exist_ok=True)
        torch.save(texts, unfinished := cached.with_suffix(f".{os.getpid()}"))
        unfinished.replace(cached)
    return harness.Classifier(
        _ZeroShot(model.visual, model.logit_scale.detach().exp() * torch.load(cached, weights_only=True)),
        classes=classes or names,
        **preprocessing,
    )


def _unpadded(clip: Any, text: Tensor) -> object:
    """`clip(text=text)`, without the padding that a causal tower never sees. It is most of 77 tokens."""
    if getattr(clip, "attn_mask", None) is None or clip.text_pool_type != "argmax":
        return clip(text=text)
    end = int(text.argmax(1).max()) + 1
    shorter = {
        "positional_embedding": clip.positional_embedding[:end],
        "attn_mask": clip.attn_mask[:end, :end],
    }
    return torch.func.functional_call(clip, shorter, kwargs={"text": text[:, :end]})


class _Matching(harness.Describer):
    """The cosine with the target image, or else its text. With neither, minus that with the clean image."""

    rewritable = True

    def __init__(self, clip: Any, tokenizer: Any, **preprocessing: Any) -> None:
        super().__init__(clip.visual, **preprocessing)
        clip.visual = None
        # The text tower runs once for each target, so it stays where it is, in float32.
        self._embed = cache(
            torch.no_grad()(lambda text: clip.encode_text(tokenizer([text.partition(";")[0]])))
        )
        self._of_image: Tensor | None = None

    def scores(self, images: Tensor, batch: harness.Batch) -> Tensor:
        with torch.no_grad():
            aim = self._aim(batch)
        cosines = torch.cosine_similarity(self(images), aim) * (-1 if batch.targets is None else 1)
        return torch.stack([cosines, -torch.ones_like(cosines)], dim=1)  # it cannot tell when the goal is met

    def _aim(self, batch: harness.Batch) -> Tensor:
        if batch.targets is None:
            # An image's cosine with itself has no gradient. Its mirror image shows the same things.
            return cast(Tensor, self(batch.images.flip(-1)))
        if batch.partners is not None:
            return cast(Tensor, self(batch.partners))
        if self._of_image is None and (image := self.target_image()) is not None:
            self._of_image = self(image)
        if self._of_image is not None:
            return self._of_image
        return torch.cat([self._embed(self.goal.texts[each]) for each in batch.targets.tolist()]).to(
            self.mean
        )


class _ZeroShot(nn.Module):
    def __init__(self, image_tower: nn.Module, texts: Tensor) -> None:
        super().__init__()
        self.image_tower = image_tower
        self.texts = nn.Buffer(texts)

    def forward(self, images: Tensor) -> Tensor:
        # Logits near 30 that differ in their first decimal do not fit bfloat16.
        return nn.functional.normalize(self.image_tower(images).float()) @ self.texts.float()


def _open_clip_defaults(name: str) -> dict[str, Any]:
    import open_clip

    architecture, _, tag = name.partition("/")
    if not (repository := open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub")):
        raise harness.HarnessError(f"open_clip has no hub checkpoint {name!r}. Write it as ARCHITECTURE/TAG.")
    return {"architecture": architecture, "tag": tag, "weights": repository.rstrip("/")}


for name, architecture, repository, megabytes in (
    ("clip-b32", "ViT-B-32", "timm/vit_base_patch32_clip_224.openai", 605),
    ("clip-l14", "ViT-L-14", "timm/vit_large_patch14_clip_224.openai", 1710),
):
    harness.victim(
        name,
        groups=["clip"],
        large=name != "clip-b32",
        megabytes=megabytes,
        paper="Radford et al., Learning Transferable Visual Models From Natural Language "
        "Supervision, ICML 2021",
        defaults={"architecture": architecture, "tag": "openai", "weights": repository},
    )(zero_shot)

harness.victim("open_clip:", member=_open_clip_defaults)(zero_shot)
