"""Keras models with random weights agree with TensorFlow once it has frozen them."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

import keras  # noqa: E402
from keras import layers  # noqa: E402
from support.tensorflow_oracle import check_function  # noqa: E402

SIDES = {
    **dict.fromkeys(("MobileNet", "MobileNetV2", "MobileNetV3Small", "ResNet50", "DenseNet121"), 64),
    **dict.fromkeys(("EfficientNetB0", "EfficientNetV2B0", "ConvNeXtTiny"), 64),
    "Xception": 80,
    "InceptionV3": 139,  # any smaller, and its last batch norms see too few pixels not to amplify rounding
}
SEQUENCE_LAYERS = {
    "LSTM": lambda x: layers.LSTM(6, return_sequences=True)(x),
    "GRU": lambda x: layers.Bidirectional(layers.GRU(5))(x),
    "masked": lambda x: layers.SimpleRNN(4, return_sequences=True)(layers.Masking()(x)),
    "attention": lambda x: layers.LayerNormalization()(layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)),
    "convolution": lambda x: layers.Conv1DTranspose(3, 3, 2)(layers.Conv1D(4, 3, padding="causal", dilation_rate=2)(x)),
}


@pytest.mark.parametrize("name", SIDES)
def test_application(name):
    """Under the first moments of its batch norms, a signal would die out. So they get those of some pictures."""
    keras.utils.set_random_seed(0)
    shape = (SIDES[name], SIDES[name], 3)
    model = getattr(keras.applications, name)(weights=None, input_shape=shape, classifier_activation=None)
    pictures = np.random.default_rng(0).random((8, *shape), np.float32) * 255
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(pictures, training=True)
    check_function(model, [tf.TensorSpec((None, *shape))], [pictures[:1]], [pictures[1:3]], tolerance=1e-3)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_sequence_layer(name, lower):
    keras.utils.set_random_seed(0)
    model = keras.Model(x := keras.Input((None, 3)), SEQUENCE_LAYERS[name](x))
    sequences = np.random.default_rng(0).normal(size=(3, 7, 3)).astype(np.float32)
    sequences[1, 4:] = 0
    check_function(model, [tf.TensorSpec((None, None, 3))], [sequences], [sequences[:1, :4]], lower=lower)
