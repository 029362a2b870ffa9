"""The one ordered list of rules. Each is tried once on every operation, from first to last."""

from lanewise import extensions
from lanewise.rewrites import (
    attention,
    common,
    decoding,
    dilation,
    hints,
    joining,
    meanings,
    normalisation,
    passes,
    products,
    quantized,
    requantization,
    selection,
    softmax,
    weights,
)
from lanewise.rewrites.matcher import Rule

RULES = [
    # What a model means
    meanings.phase_of_spectrum,
    meanings.float32_between_operators,
    # From each format's spelling to the common operators
    dilation.dilated_convolution,
    common.float_builtin,
    common.fused_matmul,
    common.einsum_as_product,
    # Integer codes stay codes
    quantized.transposed_codes,
    quantized.moved_codes,
    quantized.concatenated_codes,
    quantized.unchanged_codes,
    quantized.integer_convolution,
    quantized.integer_product,
    requantization.requantized_sums,
    requantization.tabulated_codes,
    # Weights stay as narrow as they are stored
    weights.transposed_narrow_floats,
    weights.gathered_narrow_rows,
    weights.product_with_blocks,
    weights.product_with_narrow_floats,
    weights.product_with_codes,
    weights.convolution_with_narrow_floats,
    weights.convolution_with_codes,
    # Operators that exporters spell out
    normalisation.statistics_of_groups,
    normalisation.affine_of_groups,
    normalisation.layer_normalisation,
    normalisation.rms_normalisation,
    normalisation.shifted_normalisation,
    normalisation.group_normalisation,
    normalisation.erf_of_quotient,
    softmax.spelled_out_softmax,
    softmax.shifted_softmax,
    softmax.best_of_softmax,
    attention.attention,
    products.one_hot_product,
    # Less work, and less memory
    selection.selected_earlier,
    selection.selected_queries,
    decoding.grouped_heads,
    decoding.grouped_heads_of_operator,
    decoding.growing_cache,
    decoding.tied_packed_table,
    decoding.packed_products_of_one_input,
    weights.tied_table,
    weights.narrow_table,
    joining.shared_input,
    hints.result_in_planes,
    hints.enlarged_in_planes,
    hints.rectified_input,
    hints.rectified_rows,
    passes.growing_concatenation,
    passes.gated_weights,
    quantized.dequantized_for_each_reader,
]


def register(added: Rule) -> Rule:
    """Add a rule of your own, or replace the one of its name. It sees the common operators."""
    extensions.note_registration()
    key = added.function.__module__, added.name
    RULES[:] = [rule for rule in RULES if (rule.function.__module__, rule.name) != key]
    RULES.insert(RULES.index(quantized.transposed_codes), added)
    return added
