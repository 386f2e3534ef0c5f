"""An int8 copy of FET-LM's LSTM decoder, which samples two to three times as fast on an x86 CPU.

The matrix products are oneDNN's, on plain int8 tensors. torch has deprecated the quantized tensors that FBGEMM needs.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .decoder_fetlm import Decoder, IncrementalDecoder, LstmDecoder, LstmState
from .sampling_fetlm import TOKEN_BLOCK_SIZE
from .softmax_fetlm import get_level_slices, round_up

MIN_INT8_TEMPERATURE = 0.5  # A lower temperature would amplify the quantization error of the logits.
MAX_QUANTIZED_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which full 8-bit weights would overflow.
INPUT_STEPS = 254  # The range of the inputs. One more step remains for rounding the zero point up.
MAX_FLOAT_MULTIPLICATIONS = 1_500_000  # A smaller matrix product takes less time in float32 than with quantization.
ROW_MULTIPLE = 4  # oneDNN compiles a kernel for each number of rows, so larger batches are padded to a multiple.
# z_t shares a quantization scale with larger features, and its weights share one with smaller weights. Multiplying
# z_t and dividing its weights by this factor balances both.
TOPIC_SCALE = 4
HIDDEN_RANGE = -1.0, 1.0  # The range of an LSTM's hidden state.
PADDING_LOGIT = -1e30
CONVOLUTION_GEOMETRY = (1, 1), (0, 0), (1, 1), 1  # The stride, padding, dilation and number of groups.
# The output of any other module, such as a LoRA layer, does not follow from the weights that `Int8Decoder` copies.
QUANTIZABLE_MODULE_TYPES = {LstmDecoder, nn.Embedding, nn.Identity, nn.Linear, nn.LSTM}


def select_decoder(decoder: Decoder, temperature: float) -> IncrementalDecoder:
    """Return the int8 copy of `decoder` if it applies to sampling at `temperature`, or else `decoder`."""
    if (
        isinstance(decoder, LstmDecoder)
        and temperature >= MIN_INT8_TEMPERATURE
        and decoder.token_bias.dtype == torch.float32
        and supports_int8(decoder.token_bias.device)
        and not torch.is_autocast_enabled("cpu")
        and QUANTIZABLE_MODULE_TYPES.issuperset(map(type, decoder.modules()))
    ):
        # Quantizing takes as long as sampling a thousand tokens, so the copy is reused until a weight changes.
        return decoder.quantization_cache.get_or_compute(
            decoder.parameters(), lambda: Int8Decoder(decoder), decoder.config.common_tokens
        )
    return decoder


def supports_int8(device: torch.device) -> bool:
    """Return whether oneDNN's int8 matrix products are available on `device`."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and probe_operators()


@cache
def probe_operators() -> bool:
    """Return whether an int8 product is correct. A saved model's code may run on a torch whose operators differ."""
    weight = torch.linspace(-1, 1, 64, dtype=torch.float32, device="cpu").view(8, 8)
    try:
        return Int8Linear(weight).multiply_int8(weight).allclose(weight @ weight.T, atol=0.1)
    except (AttributeError, RuntimeError, TypeError):
        return False


class Int8Linear:
    """A linear layer with per-row int8 weights, whose input is quantized at each call.

    Args:
        weight: The weight, of shape `(out_features, in_features)`.
        bias: The bias, of shape `(out_features,)`.
        input_range: Bounds of every input, which include 0. By default, they are measured at each call.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, input_range: tuple[float, float] | None = None
    ) -> None:
        scales = weight.abs().amax(dim=1).clamp(min=1e-8) / MAX_QUANTIZED_WEIGHT
        integers = (weight * scales.reciprocal()[:, None]).round_()
        kernel = integers.to(torch.int8)[..., None, None]
        packed_kernel = torch.ops.onednn.qconv_prepack(kernel, scales, 1.0, 0, *CONVOLUTION_GEOMETRY, None)
        self.weight_arguments = packed_kernel, scales, torch.zeros_like(scales, dtype=torch.int32)
        self.weight_sums = integers.sum(dim=1) * scales
        self.bias = torch.zeros_like(scales) if bias is None else bias
        self.static_quantization = self._compute_quantization(*input_range) if input_range else None
        self.max_float_rows = MAX_FLOAT_MULTIPLICATIONS // weight.numel()
        self.transposed_weight = weight.T.contiguous() if self.max_float_rows else None

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return approximately `F.linear(inputs, weight, bias)`."""
        if self.transposed_weight is not None and inputs.shape[0] <= self.max_float_rows:
            return torch.addmm(self.bias, inputs, self.transposed_weight)
        return self.multiply_int8(inputs)

    def multiply_int8(self, inputs: Tensor) -> Tensor:
        """Compute the layer as a 1x1 convolution, over a channels-last image with one pixel per row of `inputs`.

        oneDNN's linear operator would repack the weights at each call on AVX2.
        """
        scale, zero_point, bias = self.static_quantization or self._compute_quantization(*map(float, inputs.aminmax()))
        row_count, column_count = inputs.shape
        integers = torch.full_like(inputs, zero_point + 0.5).add_(inputs, alpha=1 / scale).byte()  # `byte` truncates.
        if row_count > ROW_MULTIPLE and row_count % ROW_MULTIPLE:
            integers = F.pad(integers, (0, 0, 0, -row_count % ROW_MULTIPLE))
        image = integers.view(1, -1, 1, column_count).permute(0, 3, 1, 2)
        outputs = torch.ops.onednn.qconv_pointwise.default(
            image, scale, 0, *self.weight_arguments, bias, *CONVOLUTION_GEOMETRY, 1.0, 0, torch.float32, "none", [], ""
        )
        return outputs.as_strided((row_count, outputs.shape[1]), (outputs.shape[1], 1))

    def _compute_quantization(self, minimum: float, maximum: float) -> tuple[float, int, Tensor]:
        """Return the scale and the zero point of the inputs, and a bias that cancels the zero point.

        Passing the zero point to oneDNN can make it repack the weights.
        """
        minimum, maximum = min(minimum, 0), max(maximum, 0)  # 0 must be exactly representable.
        scale = (maximum - minimum) / INPUT_STEPS or 1.0
        zero_point = math.ceil(-minimum / scale)
        return scale, zero_point, self.bias.add(self.weight_sums, alpha=-zero_point * scale)


@dataclass
class Int8LstmState(LstmState):
    """An LSTM state that also holds the contribution of `z` to the gates, which is the same at every step."""

    latent_gates: Tensor


class Int8Decoder:
    """An `IncrementalDecoder` that approximates `decoder` with int8 matrix products.

    Its logits are padded to a multiple of `TOKEN_BLOCK_SIZE` columns for blockwise sampling. The padding has
    probability 0.
    """

    @torch.no_grad()
    def __init__(self, decoder: LstmDecoder) -> None:
        self.config = config = decoder.config
        input_weight, recurrent_weight, input_bias, recurrent_bias = decoder.lstm.all_weights[0]
        # tanh(x) = 2 * sigmoid(2 * x) - 1, so one sigmoid computes all four gates if the cell gate's input is doubled.
        gate_scales = torch.tensor([1, 1, 2, 1]).repeat_interleave(config.hidden_size)
        scaled_input_weight = gate_scales[:, None] * input_weight
        token_weight, self.latent_weight = scaled_input_weight.tensor_split([config.embedding_size], dim=1)
        # Each token's contribution to the gates, of shape (vocab_size, 4 * hidden_size).
        token_embeddings = decoder.embed_tokens(torch.arange(config.vocab_size))
        self.token_gates = F.linear(token_embeddings, token_weight, gate_scales * (input_bias + recurrent_bias))
        self.recurrent_layer = Int8Linear(gate_scales[:, None] * recurrent_weight, input_range=HIDDEN_RANGE)
        self.output_projection = None
        if isinstance(decoder.narrow, nn.Linear):
            self.output_projection = Int8Linear(decoder.narrow.weight, decoder.narrow.bias, HIDDEN_RANGE)

        weight = decoder.get_output_embedding_weight()
        self.latent_scales = torch.where(torch.arange(config.logit_latent_size) < config.num_topics, TOPIC_SCALE, 1.0)
        if decoder.topic_output is not None:
            weight = torch.cat([weight, decoder.topic_output.weight / self.latent_scales], dim=1)
        padding = round_up(config.vocab_size, TOKEN_BLOCK_SIZE) - config.vocab_size
        weight = F.pad(weight, (0, 0, 0, padding))
        bias = F.pad(decoder.token_bias, (0, padding), value=PADDING_LOGIT)
        feature_range = None if self.output_projection or config.logit_latent_size else HIDDEN_RANGE
        self.level_layers = [
            Int8Linear(weight[rows], bias[rows], feature_range) for rows in get_level_slices(config.common_tokens)
        ]

    def prefill(self, input_ids: Tensor, z: Tensor, attention_mask: Tensor | None = None) -> Int8LstmState:
        """Return the state after the prompts `input_ids`. Padding leaves the state unchanged."""
        hidden, cell = z.new_zeros(2, len(z), self.config.hidden_size)
        state = Int8LstmState(hidden, cell, latent_gates=F.linear(z, self.latent_weight))
        for position, token_ids in enumerate(input_ids.unbind(dim=1)):
            previous, state = state, self.decode_step(token_ids, z, state)
            if attention_mask is not None:
                state.restore_padded_rows(previous, attention_mask[:, position])
        return state

    def decode_step(self, token_ids: Tensor, z: Tensor, state: Int8LstmState) -> Int8LstmState:
        """Return the state after `token_ids`, by the equations of `nn.LSTM`."""
        gates = self.recurrent_layer(state.hidden)
        gates.add_(self.token_gates.index_select(0, token_ids)).add_(state.latent_gates)
        input_gate, forget_gate, cell_gate, output_gate = gates.sigmoid_().chunk(4, dim=1)
        cell = (forget_gate * state.cell).sub_(input_gate).addcmul_(input_gate, cell_gate, value=2)
        return Int8LstmState(cell.tanh().mul_(output_gate), cell, state.latent_gates)

    def compute_output_features(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the input of the output layer."""
        features = self.output_projection(hidden) if self.output_projection else hidden
        if not len(self.latent_scales):
            return features
        return torch.cat([features, self.latent_scales * z[:, : len(self.latent_scales)]], dim=1)

    def compute_level_logits(self, features: Tensor, level: int) -> Tensor:
        """Return the logits of one level of the softmax."""
        return self.level_layers[level](features)
