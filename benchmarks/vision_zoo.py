"""The vision models of `benchmarks.vision`, where they are kept, and inputs for them."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks.zoo import Array, smooth

_PHOTO = 3, 224, 224
# By torchvision's or timm's name, the shape of an input. Kernels were tuned on these.
TUNED = {
    "efficientnet_b0": _PHOTO,
    "regnet_y_400mf": _PHOTO,
    "timm/convnext_atto": _PHOTO,
    "deeplabv3_mobilenet_v3_large": (3, 256, 256),
    "efficientnet_b0-qdq": _PHOTO,
    "mobilenet_v2-qdq": _PHOTO,
    "resnet18-qdq": _PHOTO,
    "mnasnet1_0": _PHOTO,
    "shufflenet_v2_x1_0": _PHOTO,
    "densenet121": _PHOTO,
    "resnext50_32x4d": _PHOTO,
    "timm/ghostnet_100": _PHOTO,
    "timm/mobilenetv4_conv_small": _PHOTO,
    "timm/deit_tiny_patch16_224": _PHOTO,
    "timm/mobilevit_xs": (3, 256, 256),
    "lraspp_mobilenet_v3_large": (3, 384, 384),
    "deeplabv3_resnet50": (3, 160, 160),
    "ssdlite320_mobilenet_v3_large": (3, 320, 320),
    "r2plus1d_18": (3, 4, 112, 112),
    "resnet50-qdq": _PHOTO,
    "mobilenet_v3_large-qdq": _PHOTO,
    "squeezenet1_1-qdq": _PHOTO,
    "efficientnet_v2_s-qdq": _PHOTO,
    "mobilenet_v3_small": _PHOTO,
    "googlenet": _PHOTO,
    "regnet_x_800mf": _PHOTO,
    "resnet34": _PHOTO,
    "timm/rexnet_100": _PHOTO,
    "timm/hardcorenas_a": _PHOTO,
    "timm/xcit_nano_12_p16_224": _PHOTO,
    "swin_t": _PHOTO,
    "fcn_resnet50": (3, 160, 160),
    "deeplabv3_resnet101": (3, 128, 128),
    "fcos_resnet50_fpn": (3, 192, 192),
    "mc3_18": (3, 4, 112, 112),
    "mnasnet0_75-qdq": _PHOTO,
    "regnet_y_800mf-qdq": _PHOTO,
    "timm/tinynet_a-qdq": (3, 192, 192),
    "timm/dla34-qdq": _PHOTO,
    "timm/mixnet_s": _PHOTO,
    "timm/res2net50_26w_4s": _PHOTO,
    "timm/levit_128s": _PHOTO,
    "timm/edgenext_xx_small": _PHOTO,
    "timm/poolformer_s12": _PHOTO,
    "timm/resnest14d": _PHOTO,
    "timm/efficientvit_b0": _PHOTO,
    "timm/hrnet_w18_small": _PHOTO,
    "timm/mobileone_s0": _PHOTO,
    "timm/nf_regnet_b0": _PHOTO,
    "timm/coat_lite_tiny": _PHOTO,
    "shufflenet_v2_x0_5-qdq": _PHOTO,
    "timm/deit_tiny_patch16_224-qdq": _PHOTO,
    "timm/mixnet_s-qdq": _PHOTO,
    "lraspp_mobilenet_v3_large-qdq": _PHOTO,
    "s3d": (3, 16, 224, 224),
}
# No kernel was tuned on these.
HELD_OUT = {
    "timm/lcnet_100": _PHOTO,
    "timm/spnasnet_100": _PHOTO,
    "timm/cs3darknet_s": _PHOTO,
    "timm/skresnet18": _PHOTO,
    "timm/fastvit_t8": _PHOTO,
    "timm/pvt_v2_b0": _PHOTO,
    "timm/efficientformer_l1": _PHOTO,
    "inception_v3": (3, 299, 299),
    "fcn_resnet101": (3, 128, 128),
    "retinanet_resnet50_fpn": (3, 192, 192),
    "ssd300_vgg16": (3, 300, 300),
    "r3d_18": (3, 4, 112, 112),
    "timm/fbnetc_100-qdq": _PHOTO,
    "timm/repvgg_a0-qdq": _PHOTO,
    "timm/efficientnet_lite0-qdq": _PHOTO,
    "timm/seresnext26d_32x4d-qdq": _PHOTO,
}
ARCHITECTURES = TUNED | HELD_OUT
MEDIAPIPE = [
    *("face_detection_full_range_sparse", "face_detection_short_range", "face_landmark"),
    *("hand_landmark_full", "hand_landmark_lite", "hand_recrop", "iris_landmark"),
    *("palm_detection_full", "palm_detection_lite", "pose_detection", "pose_landmark_full"),
    *("selfie_segmentation", "selfie_segmentation_landscape"),
]


def _folder() -> Path:
    (folder := platformdirs.user_cache_path("lanewise-zoo") / "vision").mkdir(0o777, True, True)
    return folder


def exported_path(name: str) -> Path:
    return _folder() / f"{name.removeprefix('timm/')}.onnx"


def pictures(name: str, count: int) -> Array:
    """Waves with some grain, at the size of normalised photos."""
    shape = ARCHITECTURES[name]
    waves = np.stack([np.roll(smooth(*shape), 37 * n, -1) * (-1) ** n for n in range(count)])
    return 2 * waves + np.random.default_rng(0).normal(0, 0.3, waves.shape).astype(np.float32)


def mediapipe_path(name: str) -> Path:
    """Downloads MediaPipe's wheel on first use, and does not install it."""
    folder = _folder()
    if not (path := folder / f"{name}.tflite").exists():
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        if not any(folder.glob("mediapipe*.whl")):
            subprocess.run([*command, "-qd", folder, "mediapipe==0.10.21"], check=True)
        with zipfile.ZipFile(next(folder.glob("mediapipe*.whl"))) as wheel:
            inside = next(n for n in wheel.namelist() if n.endswith(f"/{path.name}"))
            path.write_bytes(wheel.read(inside))
    return path
