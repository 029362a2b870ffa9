"""What the standard's schemas allow, written by `python scripts/list_schemas.py`.

A line has an operator, the opset from which it holds, the counts of inputs and of outputs, and the
attributes. `onnx.defs` has the same facts, but is slow to import.
"""

# ruff: noqa: E501
TABLE = """\
Abs 1 1 1 consumed_inputs:INTS
Abs 6 1 1
Acos 7 1 1
Acosh 9 1 1
Add 1 2 1 axis:INT broadcast:INT consumed_inputs:INTS
Add 6 2 1 axis:INT broadcast:INT
Add 7 2 1
AffineGrid 20 2 1 align_corners:INT
And 1 2 1 axis:INT broadcast:INT
And 7 2 1
ArgMax 1 1 1 axis:INT keepdims:INT
ArgMax 12 1 1 axis:INT keepdims:INT select_last_index:INT
ArgMin 1 1 1 axis:INT keepdims:INT
ArgMin 12 1 1 axis:INT keepdims:INT select_last_index:INT
Asin 7 1 1
Asinh 9 1 1
Atan 7 1 1
Atanh 9 1 1
Attention 23 3-6 1-4 is_causal:INT kv_num_heads:INT q_num_heads:INT qk_matmul_output_mode:INT scale:FLOAT softcap:FLOAT softmax_precision:INT
Attention 24 3-7 1-4 is_causal:INT kv_num_heads:INT q_num_heads:INT qk_matmul_output_mode:INT scale:FLOAT softcap:FLOAT softmax_precision:INT
Attention 25 3-7 1-4 is_causal:INT kv_num_heads:INT left_window_size:INT q_num_heads:INT qk_matmul_output_mode:INT right_window_size:INT scale:FLOAT softcap:FLOAT softmax_precision:INT
AveragePool 1 1 1 auto_pad:STRING kernel_shape:INTS pads:INTS strides:INTS
AveragePool 7 1 1 auto_pad:STRING count_include_pad:INT kernel_shape:INTS pads:INTS strides:INTS
AveragePool 10 1 1 auto_pad:STRING ceil_mode:INT count_include_pad:INT kernel_shape:INTS pads:INTS strides:INTS
AveragePool 19 1 1 auto_pad:STRING ceil_mode:INT count_include_pad:INT dilations:INTS kernel_shape:INTS pads:INTS strides:INTS
BatchNormalization 1 5 1-5 consumed_inputs:INTS epsilon:FLOAT is_test:INT momentum:FLOAT spatial:INT
BatchNormalization 6 5 1-5 epsilon:FLOAT is_test:INT momentum:FLOAT spatial:INT
BatchNormalization 7 5 1-5 epsilon:FLOAT momentum:FLOAT spatial:INT
BatchNormalization 9 5 1-5 epsilon:FLOAT momentum:FLOAT
BatchNormalization 14 5 1-3 epsilon:FLOAT momentum:FLOAT training_mode:INT
Bernoulli 15 1 1 dtype:INT seed:FLOAT
BitCast 26 1 1 to:INT
BitShift 11 2 1 direction:STRING
BitwiseAnd 18 2 1
BitwiseNot 18 1 1
BitwiseOr 18 2 1
BitwiseXor 18 2 1
BlackmanWindow 17 1 1 output_datatype:INT periodic:INT
Cast 1 1 1 to:STRING
Cast 6 1 1 to:INT
Cast 19 1 1 saturate:INT to:INT
Cast 24 1 1 round_mode:STRING saturate:INT to:INT
CastLike 15 2 1
CastLike 19 2 1 saturate:INT
CastLike 24 2 1 round_mode:STRING saturate:INT
CausalConvWithState 27 2-4 2 activation:STRING
CausalConvWithState 29 2-4 2 activation:STRING dilation:INT
Ceil 1 1 1 consumed_inputs:INTS
Ceil 6 1 1
Celu 12 1 1 alpha:FLOAT
CenterCropPad 18 2 1 axes:INTS
Clip 1 1 1 consumed_inputs:INTS max:FLOAT min:FLOAT
Clip 6 1 1 max:FLOAT min:FLOAT
Clip 11 1-3 1
Col2Im 18 3 1 dilations:INTS pads:INTS strides:INTS
Compress 9 2 1 axis:INT
Concat 1 1- 1 axis:INT
Concat 4 1- 1 axis:INT
ConcatFromSequence 11 1 1 axis:INT new_axis:INT
Constant 1 0 1 value:TENSOR
Constant 11 0 1 sparse_value:SPARSE_TENSOR value:TENSOR
Constant 12 0 1 sparse_value:SPARSE_TENSOR value:TENSOR value_float:FLOAT value_floats:FLOATS value_int:INT value_ints:INTS value_string:STRING value_strings:STRINGS
ConstantOfShape 9 1 1 value:TENSOR
Conv 1 2-3 1 auto_pad:STRING dilations:INTS group:INT kernel_shape:INTS pads:INTS strides:INTS
ConvInteger 10 2-4 1 auto_pad:STRING dilations:INTS group:INT kernel_shape:INTS pads:INTS strides:INTS
ConvTranspose 1 2-3 1 auto_pad:STRING dilations:INTS group:INT kernel_shape:INTS output_padding:INTS output_shape:INTS pads:INTS strides:INTS
Cos 7 1 1
Cosh 9 1 1
CumProd 26 2 1 exclusive:INT reverse:INT
CumSum 11 2 1 exclusive:INT reverse:INT
DFT 17 1-2 1 axis:INT inverse:INT onesided:INT
DFT 20 1-3 1 inverse:INT onesided:INT
DeformConv 19 3-5 1 dilations:INTS group:INT kernel_shape:INTS offset_group:INT pads:INTS strides:INTS
DepthToSpace 1 1 1 blocksize:INT
DepthToSpace 11 1 1 blocksize:INT mode:STRING
DequantizeLinear 10 2-3 1
DequantizeLinear 13 2-3 1 axis:INT
DequantizeLinear 21 2-3 1 axis:INT block_size:INT
DequantizeLinear 23 2-3 1 axis:INT block_size:INT output_dtype:INT
DequantizePacked 29 1 1 format:STRING output_dtype:INT shape:INTS
Det 11 1 1
Div 1 2 1 axis:INT broadcast:INT consumed_inputs:INTS
Div 6 2 1 axis:INT broadcast:INT
Div 7 2 1
Dropout 1 1 1-2 consumed_inputs:INTS is_test:INT ratio:FLOAT
Dropout 6 1 1-2 is_test:INT ratio:FLOAT
Dropout 7 1 1-2 ratio:FLOAT
Dropout 12 1-3 1-2 seed:INT
DynamicQuantizeLinear 11 1 3
Einsum 12 1- 1 equation:STRING
Elu 1 1 1 alpha:FLOAT consumed_inputs:INTS
Elu 6 1 1 alpha:FLOAT
Equal 1 2 1 axis:INT broadcast:INT
Equal 7 2 1
Erf 9 1 1
Exp 1 1 1 consumed_inputs:INTS
Exp 6 1 1
Expand 8 2 1
Expm1 29 1 1
EyeLike 9 1 1 dtype:INT k:INT
Flatten 1 1 1 axis:INT
Floor 1 1 1 consumed_inputs:INTS
Floor 6 1 1
GRU 1 3-6 2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT output_sequence:INT
GRU 3 3-6 0-2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT linear_before_reset:INT output_sequence:INT
GRU 7 3-6 0-2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT linear_before_reset:INT
GRU 14 3-6 0-2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT layout:INT linear_before_reset:INT
Gather 1 2 1 axis:INT
GatherElements 11 2 1 axis:INT
GatherND 11 2 1
GatherND 12 2 1 batch_dims:INT
GeGLU 29 2 1 approximate:STRING
Gelu 20 1 1 approximate:STRING
Gemm 1 3 1 alpha:FLOAT beta:FLOAT broadcast:INT transA:INT transB:INT
Gemm 6 3 1 alpha:FLOAT beta:FLOAT broadcast:INT transA:INT transB:INT
Gemm 7 3 1 alpha:FLOAT beta:FLOAT transA:INT transB:INT
Gemm 11 2-3 1 alpha:FLOAT beta:FLOAT transA:INT transB:INT
GlobalAveragePool 1 1 1
GlobalLpPool 1 1 1 p:FLOAT
GlobalLpPool 2 1 1 p:INT
GlobalMaxPool 1 1 1
Greater 1 2 1 axis:INT broadcast:INT
Greater 7 2 1
GreaterOrEqual 12 2 1
GridSample 16 2 1 align_corners:INT mode:STRING padding_mode:STRING
GroupNormalization 18 3 1 epsilon:FLOAT num_groups:INT
GroupNormalization 21 3 1 epsilon:FLOAT num_groups:INT stash_type:INT
GroupedMatMul 29 3-4 1 transB:INT
HammingWindow 17 1 1 output_datatype:INT periodic:INT
HammingWindow 29 1 1 alpha:FLOAT beta:FLOAT output_datatype:INT periodic:INT
HannWindow 17 1 1 output_datatype:INT periodic:INT
HardSigmoid 1 1 1 alpha:FLOAT beta:FLOAT consumed_inputs:INTS
HardSigmoid 6 1 1 alpha:FLOAT beta:FLOAT
HardSwish 14 1 1
Hardmax 1 1 1 axis:INT
Identity 1 1 1
If 1 1 1- else_branch:GRAPH then_branch:GRAPH
ImageDecoder 20 1 1 pixel_format:STRING
InstanceNormalization 1 3 1 consumed_inputs:INTS epsilon:FLOAT
InstanceNormalization 6 3 1 epsilon:FLOAT
IsInf 10 1 1 detect_negative:INT detect_positive:INT
IsNaN 9 1 1
LRN 1 1 1 alpha:FLOAT beta:FLOAT bias:FLOAT size:INT
LSTM 1 3-8 0-3 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT input_forget:INT output_sequence:INT
LSTM 7 3-8 0-3 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT input_forget:INT
LSTM 14 3-8 0-3 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT input_forget:INT layout:INT
LayerNormalization 17 2-3 1-3 axis:INT epsilon:FLOAT stash_type:INT
LeakyRelu 1 1 1 alpha:FLOAT consumed_inputs:INTS
LeakyRelu 6 1 1 alpha:FLOAT
Less 1 2 1 axis:INT broadcast:INT
Less 7 2 1
LessOrEqual 12 2 1
LinearAttention 27 3-6 2 chunk_size:INT kv_num_heads:INT q_num_heads:INT scale:FLOAT update_rule:STRING
LinearAttention 29 3-6 2-3 chunk_size:INT kv_num_heads:INT q_num_heads:INT scale:FLOAT update_rule:STRING v_num_heads:INT
Log 1 1 1 consumed_inputs:INTS
Log 6 1 1
Log1p 29 1 1
LogCumSumExp 29 1 1 axis:INT
LogSoftmax 1 1 1 axis:INT
Loop 1 3- 1- body:GRAPH
Loop 11 2- 1- body:GRAPH
LpNormalization 1 1 1 axis:INT p:INT
LpPool 1 1 1 auto_pad:STRING kernel_shape:INTS p:FLOAT pads:INTS strides:INTS
LpPool 2 1 1 auto_pad:STRING kernel_shape:INTS p:INT pads:INTS strides:INTS
LpPool 18 1 1 auto_pad:STRING ceil_mode:INT dilations:INTS kernel_shape:INTS p:INT pads:INTS strides:INTS
MatMul 1 2 1
MatMulInteger 10 2-4 1
Max 1 1- 1 consumed_inputs:INTS
Max 6 1- 1
MaxPool 1 1 1 auto_pad:STRING kernel_shape:INTS pads:INTS strides:INTS
MaxPool 8 1 1-2 auto_pad:STRING kernel_shape:INTS pads:INTS storage_order:INT strides:INTS
MaxPool 10 1 1-2 auto_pad:STRING ceil_mode:INT dilations:INTS kernel_shape:INTS pads:INTS storage_order:INT strides:INTS
MaxRoiPool 1 2 1 pooled_shape:INTS spatial_scale:FLOAT
MaxUnpool 9 2-3 1 kernel_shape:INTS pads:INTS strides:INTS
Mean 1 1- 1 consumed_inputs:INTS
Mean 6 1- 1
MeanVarianceNormalization 9 1 1 axes:INTS
MeanVarianceNormalization 29 1 1 axes:INTS epsilon:FLOAT
MelWeightMatrix 17 5 1 output_datatype:INT
Min 1 1- 1 consumed_inputs:INTS
Min 6 1- 1
Mish 18 1 1
Mod 10 2 1 fmod:INT
Mul 1 2 1 axis:INT broadcast:INT consumed_inputs:INTS
Mul 6 2 1 axis:INT broadcast:INT
Mul 7 2 1
Multinomial 7 1 1 dtype:INT sample_size:INT seed:FLOAT
Neg 1 1 1 consumed_inputs:INTS
Neg 6 1 1
NegativeLogLikelihoodLoss 12 2-3 1 ignore_index:INT reduction:STRING
NonMaxSuppression 10 2-5 1 center_point_box:INT
NonZero 9 1 1
Not 1 1 1
OneHot 9 3 1 axis:INT
Optional 15 0-1 1 type:TYPE_PROTO
OptionalGetElement 15 1 1
OptionalHasElement 15 1 1
OptionalHasElement 18 0-1 1
Or 1 2 1 axis:INT broadcast:INT
Or 7 2 1
PRelu 1 2 1 consumed_inputs:INTS
PRelu 6 2 1
PRelu 7 2 1
Pack 29 1 1 axis:INT bits:INT group_size:INT output_type:INT radix:INT
Pad 1 1 1 mode:STRING paddings:INTS value:FLOAT
Pad 2 1 1 mode:STRING pads:INTS value:FLOAT
Pad 11 2-3 1 mode:STRING
Pad 18 2-4 1 mode:STRING
Pow 1 2 1 axis:INT broadcast:INT
Pow 7 2 1
QLinearConv 10 8-9 1 auto_pad:STRING dilations:INTS group:INT kernel_shape:INTS pads:INTS strides:INTS
QLinearMatMul 10 8 1
QuantizeLinear 10 2-3 1
QuantizeLinear 13 2-3 1 axis:INT
QuantizeLinear 19 2-3 1 axis:INT saturate:INT
QuantizeLinear 21 2-3 1 axis:INT block_size:INT output_dtype:INT saturate:INT
QuantizeLinear 23 2-3 1 axis:INT block_size:INT output_dtype:INT precision:INT saturate:INT
RMSNormalization 23 2 1 axis:INT epsilon:FLOAT stash_type:INT
RNN 1 3-6 0-2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT output_sequence:INT
RNN 7 3-6 0-2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT
RNN 14 3-6 0-2 activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING hidden_size:INT layout:INT
RandomNormal 1 0 1 dtype:INT mean:FLOAT scale:FLOAT seed:FLOAT shape:INTS
RandomNormalLike 1 1 1 dtype:INT mean:FLOAT scale:FLOAT seed:FLOAT
RandomUniform 1 0 1 dtype:INT high:FLOAT low:FLOAT seed:FLOAT shape:INTS
RandomUniformLike 1 1 1 dtype:INT high:FLOAT low:FLOAT seed:FLOAT
Range 11 3 1
Range 27 3 1 stash_type:INT
Reciprocal 1 1 1 consumed_inputs:INTS
Reciprocal 6 1 1
ReduceL1 1 1 1 axes:INTS keepdims:INT
ReduceL1 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceL2 1 1 1 axes:INTS keepdims:INT
ReduceL2 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceLogSum 1 1 1 axes:INTS keepdims:INT
ReduceLogSum 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceLogSumExp 1 1 1 axes:INTS keepdims:INT
ReduceLogSumExp 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceMax 1 1 1 axes:INTS keepdims:INT
ReduceMax 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceMean 1 1 1 axes:INTS keepdims:INT
ReduceMean 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceMin 1 1 1 axes:INTS keepdims:INT
ReduceMin 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceProd 1 1 1 axes:INTS keepdims:INT
ReduceProd 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceSum 1 1 1 axes:INTS keepdims:INT
ReduceSum 13 1-2 1 keepdims:INT noop_with_empty_axes:INT
ReduceSumSquare 1 1 1 axes:INTS keepdims:INT
ReduceSumSquare 18 1-2 1 keepdims:INT noop_with_empty_axes:INT
RegexFullMatch 20 1 1 pattern:STRING
Relu 1 1 1 consumed_inputs:INTS
Relu 6 1 1
Reshape 1 1 1 consumed_inputs:INTS shape:INTS
Reshape 5 2 1
Reshape 14 2 1 allowzero:INT
Resize 10 2 1 mode:STRING
Resize 11 3-4 1 coordinate_transformation_mode:STRING cubic_coeff_a:FLOAT exclude_outside:INT extrapolation_value:FLOAT mode:STRING nearest_mode:STRING
Resize 13 1-4 1 coordinate_transformation_mode:STRING cubic_coeff_a:FLOAT exclude_outside:INT extrapolation_value:FLOAT mode:STRING nearest_mode:STRING
Resize 18 1-4 1 antialias:INT axes:INTS coordinate_transformation_mode:STRING cubic_coeff_a:FLOAT exclude_outside:INT extrapolation_value:FLOAT keep_aspect_ratio_policy:STRING mode:STRING nearest_mode:STRING
ReverseSequence 10 2 1 batch_axis:INT time_axis:INT
RoiAlign 10 3 1 mode:STRING output_height:INT output_width:INT sampling_ratio:INT spatial_scale:FLOAT
RoiAlign 16 3 1 coordinate_transformation_mode:STRING mode:STRING output_height:INT output_width:INT sampling_ratio:INT spatial_scale:FLOAT
RotaryEmbedding 23 3-4 1 interleaved:INT num_heads:INT rotary_embedding_dim:INT
Round 11 1 1
STFT 17 2-4 1 onesided:INT
Scan 8 2- 1- body:GRAPH directions:INTS num_scan_inputs:INT
Scan 9 1- 1- body:GRAPH num_scan_inputs:INT scan_input_axes:INTS scan_input_directions:INTS scan_output_axes:INTS scan_output_directions:INTS
Scatter 9 3 1 axis:INT
ScatterElements 11 3 1 axis:INT
ScatterElements 16 3 1 axis:INT reduction:STRING
ScatterND 11 3 1
ScatterND 16 3 1 reduction:STRING
Selu 1 1 1 alpha:FLOAT consumed_inputs:INTS gamma:FLOAT
Selu 6 1 1 alpha:FLOAT gamma:FLOAT
SequenceAt 11 2 1
SequenceConstruct 11 1- 1
SequenceEmpty 11 0 1 dtype:INT
SequenceErase 11 1-2 1
SequenceInsert 11 2-3 1
SequenceLength 11 1 1
SequenceMap 17 1- 1- body:GRAPH
Shape 1 1 1
Shape 15 1 1 end:INT start:INT
Shrink 9 1 1 bias:FLOAT lambd:FLOAT
Sigmoid 1 1 1 consumed_inputs:INTS
Sigmoid 6 1 1
Sign 9 1 1
Sin 7 1 1
Sinh 9 1 1
Size 1 1 1
Slice 1 1 1 axes:INTS ends:INTS starts:INTS
Slice 10 3-5 1
Softmax 1 1 1 axis:INT
SoftmaxCrossEntropyLoss 12 2-3 1-2 ignore_index:INT reduction:STRING
Softplus 1 1 1
Softsign 1 1 1
SpaceToDepth 1 1 1 blocksize:INT
SpaceToDepth 28 1 1 blocksize:INT mode:STRING
Split 1 1-2 1- axis:INT split:INTS
Split 2 1 1- axis:INT split:INTS
Split 13 1-2 1- axis:INT
Split 18 1-2 1- axis:INT num_outputs:INT
SplitToSequence 11 1-2 1 axis:INT keepdims:INT
Sqrt 1 1 1 consumed_inputs:INTS
Sqrt 6 1 1
Squeeze 1 1 1 axes:INTS
Squeeze 13 1-2 1
StringConcat 20 2 1
StringNormalizer 10 1 1 case_change_action:STRING is_case_sensitive:INT locale:STRING stopwords:STRINGS
StringSplit 20 1 2 delimiter:STRING maxsplit:INT
Sub 1 2 1 axis:INT broadcast:INT consumed_inputs:INTS
Sub 6 2 1 axis:INT broadcast:INT
Sub 7 2 1
Sum 1 1- 1 consumed_inputs:INTS
Sum 6 1- 1
SwiGLU 28 2 1 alpha:FLOAT
Swish 24 1 1 alpha:FLOAT
Tan 7 1 1
Tanh 1 1 1 consumed_inputs:INTS
Tanh 6 1 1
TensorScatter 24 2-3 1 axis:INT mode:STRING
TfIdfVectorizer 9 1 1 max_gram_length:INT max_skip_count:INT min_gram_length:INT mode:STRING ngram_counts:INTS ngram_indexes:INTS pool_int64s:INTS pool_strings:STRINGS weights:FLOATS
ThresholdedRelu 10 1 1 alpha:FLOAT
Tile 1 3 1
Tile 6 2 1
TopK 1 1 2 axis:INT k:INT
TopK 10 2 2 axis:INT
TopK 11 2 2 axis:INT largest:INT sorted:INT
Transpose 1 1 1 perm:INTS
Trilu 14 1-2 1 upper:INT
Unique 11 1 1-4 axis:INT sorted:INT
Unpack 29 2 1 axis:INT bits:INT group_size:INT radix:INT
Unsqueeze 1 1 1 axes:INTS
Unsqueeze 13 2 1
Upsample 1 1 1 height_scale:FLOAT mode:STRING width_scale:FLOAT
Upsample 7 1 1 mode:STRING scales:FLOATS
Upsample 9 2 1 mode:STRING
Where 9 3 1
Xor 1 2 1 axis:INT broadcast:INT
Xor 7 2 1
ai.onnx.ml.ArrayFeatureExtractor 1 2 1
ai.onnx.ml.Binarizer 1 1 1 threshold:FLOAT
ai.onnx.ml.CastMap 1 1 1 cast_to:STRING map_form:STRING max_map:INT
ai.onnx.ml.CategoryMapper 1 1 1 cats_int64s:INTS cats_strings:STRINGS default_int64:INT default_string:STRING
ai.onnx.ml.DictVectorizer 1 1 1 int64_vocabulary:INTS string_vocabulary:STRINGS
ai.onnx.ml.FeatureVectorizer 1 1- 1 inputdimensions:INTS
ai.onnx.ml.Imputer 1 1 1 imputed_value_floats:FLOATS imputed_value_int64s:INTS replaced_value_float:FLOAT replaced_value_int64:INT
ai.onnx.ml.LabelEncoder 1 1 1 classes_strings:STRINGS default_int64:INT default_string:STRING
ai.onnx.ml.LabelEncoder 2 1 1 default_float:FLOAT default_int64:INT default_string:STRING keys_floats:FLOATS keys_int64s:INTS keys_strings:STRINGS values_floats:FLOATS values_int64s:INTS values_strings:STRINGS
ai.onnx.ml.LabelEncoder 4 1 1 default_float:FLOAT default_int64:INT default_string:STRING default_tensor:TENSOR keys_floats:FLOATS keys_int64s:INTS keys_strings:STRINGS keys_tensor:TENSOR values_floats:FLOATS values_int64s:INTS values_strings:STRINGS values_tensor:TENSOR
ai.onnx.ml.LinearClassifier 1 1 2 classlabels_ints:INTS classlabels_strings:STRINGS coefficients:FLOATS intercepts:FLOATS multi_class:INT post_transform:STRING
ai.onnx.ml.LinearRegressor 1 1 1 coefficients:FLOATS intercepts:FLOATS post_transform:STRING targets:INT
ai.onnx.ml.Normalizer 1 1 1 norm:STRING
ai.onnx.ml.OneHotEncoder 1 1 1 cats_int64s:INTS cats_strings:STRINGS zeros:INT
ai.onnx.ml.SVMClassifier 1 1 2 classlabels_ints:INTS classlabels_strings:STRINGS coefficients:FLOATS kernel_params:FLOATS kernel_type:STRING post_transform:STRING prob_a:FLOATS prob_b:FLOATS rho:FLOATS support_vectors:FLOATS vectors_per_class:INTS
ai.onnx.ml.SVMRegressor 1 1 1 coefficients:FLOATS kernel_params:FLOATS kernel_type:STRING n_supports:INT one_class:INT post_transform:STRING rho:FLOATS support_vectors:FLOATS
ai.onnx.ml.Scaler 1 1 1 offset:FLOATS scale:FLOATS
ai.onnx.ml.TreeEnsemble 5 1 1 aggregate_function:INT leaf_targetids:INTS leaf_weights:TENSOR membership_values:TENSOR n_targets:INT nodes_falseleafs:INTS nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:TENSOR nodes_missing_value_tracks_true:INTS nodes_modes:TENSOR nodes_splits:TENSOR nodes_trueleafs:INTS nodes_truenodeids:INTS post_transform:INT tree_roots:INTS
ai.onnx.ml.TreeEnsembleClassifier 1 1 2 base_values:FLOATS class_ids:INTS class_nodeids:INTS class_treeids:INTS class_weights:FLOATS classlabels_int64s:INTS classlabels_strings:STRINGS nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:FLOATS nodes_missing_value_tracks_true:INTS nodes_modes:STRINGS nodes_nodeids:INTS nodes_treeids:INTS nodes_truenodeids:INTS nodes_values:FLOATS post_transform:STRING
ai.onnx.ml.TreeEnsembleClassifier 3 1 2 base_values:FLOATS base_values_as_tensor:TENSOR class_ids:INTS class_nodeids:INTS class_treeids:INTS class_weights:FLOATS class_weights_as_tensor:TENSOR classlabels_int64s:INTS classlabels_strings:STRINGS nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:FLOATS nodes_hitrates_as_tensor:TENSOR nodes_missing_value_tracks_true:INTS nodes_modes:STRINGS nodes_nodeids:INTS nodes_treeids:INTS nodes_truenodeids:INTS nodes_values:FLOATS nodes_values_as_tensor:TENSOR post_transform:STRING
ai.onnx.ml.TreeEnsembleClassifier 5 1 2 base_values:FLOATS base_values_as_tensor:TENSOR class_ids:INTS class_nodeids:INTS class_treeids:INTS class_weights:FLOATS class_weights_as_tensor:TENSOR classlabels_int64s:INTS classlabels_strings:STRINGS nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:FLOATS nodes_hitrates_as_tensor:TENSOR nodes_missing_value_tracks_true:INTS nodes_modes:STRINGS nodes_nodeids:INTS nodes_treeids:INTS nodes_truenodeids:INTS nodes_values:FLOATS nodes_values_as_tensor:TENSOR post_transform:STRING
ai.onnx.ml.TreeEnsembleRegressor 1 1 1 aggregate_function:STRING base_values:FLOATS n_targets:INT nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:FLOATS nodes_missing_value_tracks_true:INTS nodes_modes:STRINGS nodes_nodeids:INTS nodes_treeids:INTS nodes_truenodeids:INTS nodes_values:FLOATS post_transform:STRING target_ids:INTS target_nodeids:INTS target_treeids:INTS target_weights:FLOATS
ai.onnx.ml.TreeEnsembleRegressor 3 1 1 aggregate_function:STRING base_values:FLOATS base_values_as_tensor:TENSOR n_targets:INT nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:FLOATS nodes_hitrates_as_tensor:TENSOR nodes_missing_value_tracks_true:INTS nodes_modes:STRINGS nodes_nodeids:INTS nodes_treeids:INTS nodes_truenodeids:INTS nodes_values:FLOATS nodes_values_as_tensor:TENSOR post_transform:STRING target_ids:INTS target_nodeids:INTS target_treeids:INTS target_weights:FLOATS target_weights_as_tensor:TENSOR
ai.onnx.ml.TreeEnsembleRegressor 5 1 1 aggregate_function:STRING base_values:FLOATS base_values_as_tensor:TENSOR n_targets:INT nodes_falsenodeids:INTS nodes_featureids:INTS nodes_hitrates:FLOATS nodes_hitrates_as_tensor:TENSOR nodes_missing_value_tracks_true:INTS nodes_modes:STRINGS nodes_nodeids:INTS nodes_treeids:INTS nodes_truenodeids:INTS nodes_values:FLOATS nodes_values_as_tensor:TENSOR post_transform:STRING target_ids:INTS target_nodeids:INTS target_treeids:INTS target_weights:FLOATS target_weights_as_tensor:TENSOR
ai.onnx.ml.ZipMap 1 1 1 classlabels_int64s:INTS classlabels_strings:STRINGS
ai.onnx.preview.FlexAttention 1 3 1 prob_mod:GRAPH scale:FLOAT score_mod:GRAPH softmax_precision:INT
ai.onnx.preview.training.Adagrad 1 3- 1- decay_factor:FLOAT epsilon:FLOAT norm_coefficient:FLOAT
ai.onnx.preview.training.Adam 1 3- 1- alpha:FLOAT beta:FLOAT epsilon:FLOAT norm_coefficient:FLOAT norm_coefficient_post:FLOAT
ai.onnx.preview.training.Gradient 1 1- 1- xs:STRINGS y:STRING zs:STRINGS
ai.onnx.preview.training.Momentum 1 3- 1- alpha:FLOAT beta:FLOAT mode:STRING norm_coefficient:FLOAT"""
