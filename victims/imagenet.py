"""The ImageNet classifiers of the two papers, one checkpoint to a name."""

import harness

from .loaders import timm_classifier, transformers_classifier

# Name, group, whether the small preset leaves it out of `all`, and timm's name for the checkpoint.
_TIMM = [
    ("resnet18", "cnn", False, "resnet18.a1_in1k"),
    ("resnet50", "cnn", True, "resnet50.tv_in1k"),
    ("resnet50-a1", "cnn", False, "resnet50.a1_in1k"),
    ("resnet152", "cnn", True, "resnet152.tv_in1k"),
    ("vgg19", "cnn", True, "vgg19.tv_in1k"),
    ("inception-v3", "cnn", True, "inception_v3.tv_in1k"),
    ("wrn50-2", "cnn", True, "wide_resnet50_2.tv_in1k"),
    ("densenet161", "cnn", True, "densenet161.tv_in1k"),
    ("mobilenet-v2", "cnn", False, "mobilenetv2_100.ra_in1k"),
    ("efficientnet-b7", "cnn", True, "tf_efficientnet_b7.aa_in1k"),
    ("convnext-b", "cnn", True, "convnext_base.fb_in1k"),
    ("vit-b32", "transformer", True, "vit_base_patch32_224.augreg_in21k_ft_in1k"),
    ("swin-b", "transformer", True, "swin_base_patch4_window7_224.ms_in1k"),
    ("deit-b", "transformer", True, "deit_base_patch16_224.fb_in1k"),
    ("mixer-b16", "mlp", False, "mixer_b16_224.goog_in21k_ft_in1k"),
    ("mixer-l16", "mlp", True, "mixer_l16_224.goog_in21k_ft_in1k"),
]


def _timm_defaults(model: str) -> dict[str, str]:
    if "." not in model:
        from timm.models import get_pretrained_cfg

        config = get_pretrained_cfg(model)
        if config is None or not config.tag:
            raise harness.HarnessError(f"timm has no pretrained model named {model!r}.")
        model = f"{model}.{config.tag}"
    return {"model": model, "weights": f"timm/{model}"}


for name, group, large, model in _TIMM:
    harness.victim(name, groups=[group], large=large, defaults=_timm_defaults(model))(timm_classifier)

harness.victim("vit-b16", groups=["transformer"], defaults={"weights": "google/vit-base-patch16-224"})(
    transformers_classifier
)
harness.victim("timm:", member=_timm_defaults)(timm_classifier)
harness.victim("hf:", member=lambda location: {"weights": location})(transformers_classifier)
