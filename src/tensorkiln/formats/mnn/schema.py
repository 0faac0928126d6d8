"""The fields of MNN's FlatBuffers schema, as of MNN 3.6, in their order. No package has classes for it.

A field is `name:type`, with `=default` where that is not zero, and `[type]` is a vector. A field named `_` says nothing
about the result, and is not read: it is a hint to MNN's kernels, or repeats what the operands' own types say.
"""

TABLES = {
    "Net": """_ descriptions:[TensorDescribe] _ nodes:[Op] output_names:[str] _ source:NetSource
        tensors:[str] _ usage:Usage subgraphs:[SubGraph] _""",
    "SubGraph": "name:str inputs:[i4] outputs:[i4] tensors:[str] nodes:[Op] descriptions:[TensorDescribe]",
    "TensorDescribe": "_ index:i4 _ _ quantization:TensorQuantInfo",
    "TensorQuantInfo": "scale:f4 zero:f4 min:f4=-128 max:f4=127 type:DataType",
    "Op": """inputs:[i4] kind:u1 parameters:union name:str outputs:[i4] type:OpType layout:Layout=1
        external_path:str""",
    "Blob": """dims:[i4] layout:Layout dtype:DataType=1 uint8:[u1] int8:[i1] int32:[i4] int64:[i8] float32:[f4] _
        external:[i8]""",
    "Input": "dims:[i4] dtype:DataType=1 layout:Layout=2",
    "StringVec": "names:[str]",
    "IfParam": "then_graph:str else_graph:str inputs:[StringVec] outputs:[StringVec]",
    "WhileParam": "cond_graph:str body_graph:str inputs:[StringVec] outputs:[str] updates:[StringVec]",
    "Extra": "type:str engine:str _ _ _",
    "Plugin": "type:str _",
    "Convolution2D": """common:Convolution2DCommon weight:[f4] bias:[f4] compressed:IDSTQuan
        integers:QuantizedFloatParam _ external:[i8]""",
    "Convolution2DCommon": """pad_x:i4 pad_y:i4 kernel_x:i4=1 kernel_y:i4=1 stride_x:i4=1 stride_y:i4=1 dilate_x:i4=1
        dilate_y:i4=1 pad_mode:PadMode group:i4=1 output_count:i4 _ relu:b1 relu6:b1 pads:[i4] out_pads:[i4]
        has_output_shape:b1""",
    "IDSTQuan": """buffer:[u1] alpha:[f4] type:i4 _ factor:f4 scale_in:f4 scale_out:f4 _ lowest:i4 read_type:i4
        has_scale_int:b1 shape_int32:b1 weight_size:u4 index:[u4] alpha_fp16:[f2] scale_storage:i1""",
    "QuantizedFloatParam": """weight:[i1] bias:[i4] scale:[f4] tensor_scale:[f4] _ _ zero_point:i1 output_zero_point:i1
        clamp_min:i1=-128 clamp_max:i1=127 winograd:[i4] output_type:DataType=6 float_zeros:[f4]""",
    "InnerProduct": "output_count:i4 _ _ weight:[f4] bias:[f4] axis:i4 transpose:b1 compressed:IDSTQuan",
    "Pool": """pad_x:i4 pad_y:i4 is_global:b1 kernel_x:i4 kernel_y:i4 stride_x:i4 stride_y:i4 type:PoolType
        pad_mode:PadMode _ ceil:b1=1 pads:[i4] count_type:CountType""",
    "Pool3D": "strides:[i4] kernels:[i4] pads:[i4] type:PoolType pad_mode:PadMode is_global:b1",
    "Relu": "slope:f4",
    "Relu6": "lowest:f4 highest:f4=6",
    "PRelu": "_ slope:[f4]",
    "ELU": "alpha:f4",
    "Selu": "scale:f4 alpha:f4",
    "LRN": "region_type:i4 local_size:i4 alpha:f4 beta:f4 bias:f4=1",
    "ArgMax": "out_max_val:i4 top_k:i4 axis:i4 softmax_threshold:i4",
    "Axis": "axis:i4",
    "LSTM": """output_count:i4 _ clipping_threshold:f4 weight_i:Blob weight_h:Blob bias:Blob weight_iq:Blob
        weight_ia:Blob quant_scale:f4""",
    "RNNParam": """_ is_bidirectional:b1 linear_before_reset:b1 keep_all_outputs:b1 gate_weight:Blob gate_bias:Blob
        candidate_weight:Blob candidate_bias:Blob recurrent_bias:Blob back_gate_weight:Blob back_gate_bias:Blob
        back_candidate_weight:Blob back_candidate_bias:Blob back_recurrent_bias:Blob""",
    "Slice": "axis:i4 points:[i4] source:NetSource",
    "BatchNorm": "_ slope:[f4] mean:[f4] variance:[f4] bias:[f4] _ _ epsilon:f4=0.001",
    "Scale": "_ scale:[f4] bias:[f4] external:[i8]",
    "Eltwise": "type:EltwiseType coefficients:[f4]",
    "EltwiseInt8": "type:EltwiseType first:QuantizedFloatParam second:QuantizedFloatParam result:QuantizedFloatParam",
    "Flatten": "axis:i4 end_axis:i4",
    "Permute": "dims:[i4]",
    "Reshape": "dims:[i4] order:Layout",
    "DetectionOutput": """class_count:i4 most_overlap:f4 nms_top_k:i4 keep_top_k:i4 least_score:f4 share_location:i4
        background:i4 variance_encoded:i4 code_type:i4 _""",
    "RoiParameters": "width:i4 height:i4 scale:f4 sampling_ratio:i4 aligned:b1 type:PoolType output_grad:b1",
    "Interp": """width_scale:f4 height_scale:f4 width:i4 height:i4 resize_type:i4 align_corners:b1 half_pixel_centers:b1
        width_offset:f4 height_offset:f4 cubic_coefficient:f4=-0.75 transform:Transform depth_scale:f4 depth:i4
        depth_offset:f4""",
    "Resize": "x_scale:f4 y_scale:f4",
    "PriorBox": """min_sizes:[f4] max_sizes:[f4] aspect_ratios:[f4] variances:[f4] flip:b1 clip:b1 image_width:i4
        image_height:i4 step_width:i4 step_height:i4 offset:f4""",
    "Normalize": "across_spatial:i4 channel_shared:i4 epsilon:f4 scale:[f4]",
    "CumSum": "exclusive:b1 reverse:b1",
    "BinaryOp": "function:Binary _ activation:i4",
    "UnaryOp": "function:Unary _ _",
    "PackParam": "_ axis:i4",
    "StridedSliceParam": """_ _ begin_mask:i4 end_mask:i4 ellipsis_mask:i4 new_axis_mask:i4 shrink_axis_mask:i4
        from_type:i4""",
    "SqueezeParam": "dims:[i4]",
    "CastParam": "_ to:DataType",
    "ReductionParam": "operation:Reduction dims:[i4] _ keep_dims:b1 _",
    "Gather": "_ _ _ axis:i4",
    "ExpandDims": "_ _ axis:i4",
    "TopKV2": "_ _ largest:b1=1",
    "Crop": "axis:i4=2 offsets:[i4]",
    "SpaceBatch": "block:Blob padding:Blob",
    "MatMul": "_ transpose_a:b1 transpose_b:b1 weight:[f4] bias:[f4]",
    "BatchMatMulParam": "transpose_a:b1 transpose_b:b1",
    "MomentsParam": "dims:[i4] keep_dims:b1=1 _",
    "DepthSpaceParam": "block_size:i4 mode:DepthMode",
    "ReverseSequenceParam": "batch_axis:i4 time_axis:i4",
    "DetectionPostProcessParam": """max_detections:i4 max_classes_per_detection:i4 detections_per_class:i4
        least_score:f4 most_overlap:f4 class_count:i4 use_regular_nms:b1 scales:[f4]""",
    "OneHotParam": "_ axis:i4=-1",
    "PadParam": "mode:PadValueMode",
    "LayerNorm": "axes:[i4] epsilon:f4 gamma:[f4] beta:[f4] group:i4=1 external:[i8] use_rms_norm:b1",
    "RandomUniform": "seed:i4 seed2:i4 dtype:DataType=1 low:f4 high:f4=1",
    "GridSample": "mode:SampleMode padding:BorderMode align_corners:b1 backward:b1",
    "TensorConvertInfo": "_ destination:Layout",
    "ShapeParam": "has_start:b1 start:i4 has_end:b1 end:i4",
    "StftParam": "fft_size:i4 hop:i4 onesided:b1=1",
    **dict.fromkeys(("Fill", "NonMaxSuppressionV2", "Rank"), ""),
    **dict.fromkeys(("Range", "Size", "SliceTf", "Transpose"), "_"),
    "GatherV2": "_ _ _",
}

ENUMERATIONS = {
    "Layout": "NCHW NHWC NC4HW4",
    "NetSource": "CAFFE TENSORFLOW TFLITE ONNX TORCH",
    "Usage": "INFERENCE TRAIN INFERENCE_STATIC",
    "DataType": """INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16
        QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT""",
    "PadMode": "CAFFE VALID SAME",
    "PoolType": "MAXPOOL AVEPOOL",
    "CountType": "DEFAULT INCLUDE_PADDING EXCLUDE_PADDING",
    "EltwiseType": "PROD SUM MAXIMUM SUB",
    "Transform": """NotSet AlignCorners HalfPixels PytorchHalfPixels Asymmetric TensorflowHalfPixels
        TensorflowCropAndResize""",
    "Binary": """ADD SUB MUL DIV MAX_TEMP MIN_TEMP POW REALDIV MINIMUM MAXIMUM GREATER GREATER_EQUAL LESS FLOORDIV
        SquaredDifference EQUAL LESS_EQUAL FLOORMOD MOD=19 ATAN2 LOGICALOR NOTEQUAL BITWISE_AND BITWISE_OR BITWISE_XOR
        LOGICALXOR LEFTSHIFT RIGHTSHIFT MUL_SILU""",
    "Unary": """ABS NEG FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL LOG1P BNLL ACOSH SINH
        ASINH ATANH SIGN ROUND COSH ERF ERFC ERFINV EXPM1 SIGMOID TANH HARDSWISH GELU GELU_STANDARD SILU""",
    "Reduction": "SUM ASUM SUMSQ MEAN MAXIMUM MINIMUM PROD ANY ALL",
    "DepthMode": "DCR CRD",
    "PadValueMode": "CONSTANT REFLECT SYMMETRIC EDGE",
    "SampleMode": "BILINEAR NEAREST",
    "BorderMode": "ZEROS CLAMP REFLECTION CUBE",
    "OpType": """AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat Const
        Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution DeconvolutionDepthwise Dequantize
        DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten Im2Col Gather GatherV2 Im2Seq
        InnerProduct Input Interp Log LRN LSTM MatMul MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding
        Permute Pooling Power PReLU PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat
        QuantizedDepthwiseConv2D QuantizedLogistic RasterAndInterpolate QuantizedMaxPool Texture RasterDiff
        QuantizedReshape QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6
        RequantizationRange Requantize Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid Size Slice SliceTf
        Softmax SpaceToBatchND SpatialProduct Col2Im Segment Squeeze StridedSlice CastLike StringSplit StringToNumber
        TanH TfQuantizedConv2D Threshold Tile TopKV2 Transpose UnaryOp Unpack Where Moments RNNSequenceGRU BatchMatMul
        Unsqueeze CosineSimilarity DepthToSpace SpaceToDepth ReverseSequence Pooling3D Convolution3D MatrixBandPart
        GatherND DetectionPostProcess UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D Interp3D Raster=128
        ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead TensorArrayWrite
        TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat LSTMBlockCell Reverse ROIAlign
        RandomNormal TensorArrayInsert TensorArrayErase EyeLike CumSum Det CumProd ScatterElements GatherElements Svd
        Histogram DynamicQuant Stft Plugin=256 Select ZerosLike Broastcast SetDiff1D ReluGrad Identity PoolGrad
        SoftmaxGrad Conv2DBackPropFilter TrainableParam BatchNorm ConvTranspose3D ZeroGrad Attention=299 FmhaV2 Fmhca
        SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE Extra=512 ConvInt8 Int8ToFloat DepthwiseConvInt8
        PoolInt8 FloatToInt8 EltwiseInt8 While=600 If LayerNorm=603 GridSample""",
    "union": """NONE QuantizedAdd ArgMax AsString Axis BatchNorm BinaryOp Blob CastParam Convolution2D Crop
        CropAndResize Dequantize DetectionOutput Eltwise ExpandDims Fill Flatten Gather GatherV2 InnerProduct Input
        Interp LRN LSTM MatMul NonMaxSuppressionV2 Normalize PackParam Permute Plugin Pool PRelu PriorBox Proposal
        QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedLogistic QuantizedMatMul QuantizedMaxPool
        QuantizedRelu QuantizedRelu6 QuantizedReshape QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin
        ReductionParam Relu Relu6 RequantizationRange Requantize Reshape Resize RoiParameters Scale Selu Size Slice
        SliceTf SpaceBatch SqueezeParam StridedSliceParam TensorConvertInfo TfQuantizedConv2D TopKV2 Transpose UnaryOp
        MomentsParam RNNParam BatchMatMulParam QuantizedFloatParam DepthSpaceParam EltwiseInt8 ReverseSequenceParam
        Extra Pool3D Convolution3D ELU DetectionPostProcessParam OneHotParam PadParam WhileParam IfParam RandomUniform
        LayerNorm TensorArray LSTMBlockCell GridSample LoopParam ImageProcessParam CumSum GroupNorm FmhaV2Param
        FmhcaParam AttentionParam StftParam LinearAttentionParam ShapeParam RoPEParam""",
}
"""A member's code is one more than that of the member before it, unless it is given."""
WIDE_ENUMERATIONS = ("DataType", "OpType", "Binary", "Unary")
"""These take four bytes, and the others one."""
