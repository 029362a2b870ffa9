"""Trains the classifier of `lanewise demo` on generated scribbles. Needs scikit-learn."""

import numpy as np
import onnx
from sklearn.neural_network import MLPClassifier

import lanewise
from lanewise.demo import MODEL, SIDE, scribble

GRAPH = f"""
<ir_version: 8, opset_import: ["" : 17], producer_name: "lanewise">
digits (float[batch, {SIDE}, {SIDE}] pictures)
    => (float[batch, 3] log_probabilities, int64[batch, 3] digits) <int64[1] k = {{3}}> {{
    pixels = Flatten(pictures)
    sums = Gemm(pixels, weights0, bias0)
    features = Relu(sums)
    scores = Gemm(features, weights1, bias1)
    all_log_probabilities = LogSoftmax(scores)
    log_probabilities, digits = TopK(all_log_probabilities, k)
}}
"""


def examples(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    digits = rng.integers(10, size=count)
    return np.stack([scribble(digit, rng) for digit in digits]), digits


def main() -> None:
    rng = np.random.default_rng(2024)
    pictures, digits = examples(60_000, rng)
    network = MLPClassifier((64,), alpha=0.01, early_stopping=True, random_state=0)
    network.fit(pictures.reshape(len(digits), -1), digits)
    model = onnx.parser.parse_model(GRAPH)
    for name, arrays in (("weights", network.coefs_), ("bias", network.intercepts_)):
        for layer, array in enumerate(arrays):
            # Weight decay leaves subnormal weights on the pixels that are never inked.
            rounded = array.round(6).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(rounded, f"{name}{layer}"))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, MODEL)
    pictures, digits = examples(5_000, rng)
    (guesses,) = lanewise.InferenceSession(MODEL).run(["digits"], {"pictures": pictures})
    print(f"Wrote {MODEL}. It reads {np.mean(guesses[:, 0] == digits):.1%} of new scribbles right.")


if __name__ == "__main__":
    main()
