"""dc-ETM as a `PreTrainedModel`. `network_dcetm.py` has the paper's equations and the modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.utils.generic import ModelOutput

from .configuration_dcetm import DcEtmConfig
from .editing_dcetm import TopicSplitter
from .layers_topicvae import all_gather
from .modeling_utils_topicvae import TopicVaePreTrainedModel, reject_unused_arguments
from .network_dcetm import (
    CountProjection,
    DcEtmDecoder,
    DcEtmNetwork,
    EmbeddingProjection,
    LayerPosterior,
    LsaProjection,
    OutlierDetector,
    TopicMatrices,
    accumulate_prevalence,
    compute_log_likelihoods,
    compute_objective,
    compute_rates,
    compute_rewards,
    sample_gamma,
    sample_lower_layers,
)
from .ops_dcetm import SparseCounts, upcast
from .preprocessing_dcetm import DcEtmPreprocessor, Documents

INITIALIZER_STD = 0.02
PREVALENCE_MOMENTUM = 0.2
GENERATION_CHUNK_SIZE = 256  # Documents whose dense word rates are in memory at the same time.


@dataclass
class DcEtmOutput(ModelOutput):
    """The output of `DcEtmModel.forward`. Layers are listed finest first, and topics are those after `config.edits`.

    Attributes:
        loss: The negative objective, averaged over the documents. Returned with `return_loss`, as are
            `reconstruction`, `kl` and `tables`.
        pooler_output: The proportions of all layers, of shape `(batch_size, sum(num_topics))`.
        hidden_states: For each layer, proportions of shape `(batch_size, num_topics)`. Rows sum to 1. None with
            `output_hidden_states=False`.
        reconstruction: Log-likelihoods of shape `(num_layers, batch_size)`. Without skip connections, layer 0 only.
        kl: KL divergences of shape `(num_layers, batch_size)`.
        tables: For each layer, the topic-word matrix of shape `(vocab_size, num_topics)`. Columns sum to 1.
        is_deleted: Whether an edit has deleted each document's topic, of shape `(batch_size,)`. Only with edits.
    """

    loss: Tensor | None = None
    pooler_output: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # A pipeline unbatches a tuple only under this name.
    reconstruction: Tensor | None = None
    kl: Tensor | None = None
    tables: tuple[Tensor, ...] | None = None
    is_deleted: Tensor | None = None

    @property
    def proportions(self) -> tuple[Tensor, ...] | None:
        """The same tensors as `hidden_states`."""
        return self.hidden_states


class DcEtmModel(DcEtmNetwork, TopicVaePreTrainedModel):
    """A hierarchical topic model of word counts (Li et al., 2022).

    Args:
        config: The architecture and the objective.

    Example:
        >>> import torch
        >>> model = DcEtmModel(DcEtmConfig(vocab_size=50, num_topics=[8, 2])).eval()
        >>> output = model(input_ids=torch.tensor([[3, 7, 7, 21]]))
        >>> [tuple(layer.shape) for layer in output.proportions]
        [(1, 8), (1, 2)]
    """

    config: DcEtmConfig
    base_model_prefix = "dcetm"
    _no_split_modules = ["DcEtmModel"]  # noqa: RUF012

    def __init__(self, config: DcEtmConfig) -> None:
        super().__init__(config)
        self.build_modules(config)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, CountProjection | DcEtmDecoder):
            for name, parameter in module.named_parameters():
                init.normal_(parameter, std=0.0 if "bias" in name or name == "layer_logits" else INITIALIZER_STD)
        elif isinstance(module, LsaProjection):
            init.ones_(module.idf)
            init.normal_(module.projection)
        elif isinstance(module, EmbeddingProjection | DcEtmPreprocessor | OutlierDetector | TopicSplitter):
            for buffer in module.buffers():
                init.zeros_(buffer)
        elif isinstance(module, DcEtmModel):
            uniform_prevalence = [torch.full((size,), 1 / size) for size in self.config.num_topics]
            init.copy_(module.topic_shares, torch.cat(uniform_prevalence))

    @classmethod
    def can_generate(cls) -> bool:
        """Return False: to transformers, this means autoregressive decoding with a `GenerationConfig`."""
        return False

    def get_input_embeddings(self) -> nn.Embedding:
        """Return a view of the encoder's input matrix, which has a row for each term and shares its storage.

        It is trainable only with `encoder="counts"`. `forward` reads the matrix without calling the returned module.
        """
        reader = self.encoder.reader
        embeddings = nn.Embedding.from_pretrained(reader.projection if self.config.encoder == "lsa" else reader.weight)
        if isinstance(reader, CountProjection):
            embeddings.weight = reader.weight
        return embeddings

    @torch.no_grad()
    def set_input_embeddings(self, value: Any) -> None:
        """Copy `value.weight` into the encoder's input matrix. Another shape raises `ValueError`."""
        weight = self.get_input_embeddings().weight
        if value.weight.shape != weight.shape:
            raise ValueError(f"`value.weight` must have shape {tuple(weight.shape)}, got {tuple(value.weight.shape)}.")
        weight.copy_(value.weight)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Return the input embeddings, or raise `ValueError` if their size would change."""
        size = self.config.vocab_size
        if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
            raise ValueError(f"dc-ETM's vocabulary of {size:,} terms cannot be resized. Fit a new model instead.")
        return self.get_input_embeddings()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        counts: SparseCounts | None = None,
        labels: Tensor | None = None,
        return_loss: bool | None = None,
        embeddings: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Infer topic proportions, and optionally compute the loss. Only training mode draws samples.

        Args:
            input_ids: The tokenizer's output, of shape `(batch_size, sequence_length)`.
            attention_mask: The shape of `input_ids`, with 0 at padding.
            counts: The term counts of the documents, as an alternative to `input_ids`.
            labels: The words to reconstruct, with the shape of `input_ids` and -100 at the positions to ignore.
                Defaults to the input.
            return_loss: Whether to compute the loss. Defaults to True in training mode or if `labels` is given.
            embeddings: Document embeddings from `config.embedding_model`, of shape `(batch_size, pretrained_size)`.
                Required only if the model has pretrained embeddings that are not static.
            output_hidden_states: False omits `hidden_states`, the proportions of each layer.
            return_dict: False converts the output to a tuple. The default is that of the config.
            **kwargs: Must be None, as those that PEFT passes are. `output_attentions` may also be False.

        Returns:
            A `DcEtmOutput`. A document without any known word gets the prevalence as its proportions.

        Raises:
            TypeError: If an argument is unknown, or has no effect with this model and the other arguments.
            ValueError: If neither `input_ids` nor `counts` is given, or `embeddings` is missing or has the wrong shape.
        """
        config = self.config
        if return_loss is None:
            return_loss = self.training or labels is not None
        unused_arguments = {
            "input_ids": None if counts is None else input_ids,
            "attention_mask": attention_mask if counts is not None and labels is None else None,
            "labels": None if return_loss else labels,
            "embeddings": None if config.pretrained_size else embeddings,
            "output_attentions": kwargs.get("output_attentions") or None,
        }
        reject_unused_arguments(kwargs | unused_arguments)
        documents = self._prepare_documents(input_ids, attention_mask, counts, embeddings)

        # Refined proportions have no gradient, so they can use the cached matrices.
        is_differentiable = return_loss or self.training or not config.refine_steps
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_differentiable):
            topics = self.get_topic_matrices()
        posteriors = self.encoder(documents, topics.layer_transition_matrices, return_kl=return_loss)
        proportions = self._compute_proportions(documents, [posterior.log_mean for posterior in posteriors], topics)
        if self.training:
            self._update_prevalence(all_gather(torch.cat(proportions, dim=1).detach()), topics)
        proportions, is_deleted = self._apply_edits(documents, proportions, topics)
        fields: dict[str, Any] = {"pooler_output": torch.cat(proportions, dim=1), "is_deleted": is_deleted}
        if output_hidden_states is not False:
            fields["hidden_states"] = tuple(proportions)
        if return_loss:
            targets = documents if labels is None else self.preprocessor.convert_padded_ids(labels, attention_mask)
            fields |= self._compute_loss_fields(targets.counts, posteriors, topics)
        output = DcEtmOutput(**fields)
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _compute_loss_fields(
        self, counts: SparseCounts, posteriors: Sequence[LayerPosterior], topics: TopicMatrices
    ) -> dict[str, Any]:
        config, matrices = self.config, topics.topic_word_matrices
        reconstruction = self._compute_reconstruction(counts, posteriors, matrices)
        kl = torch.stack([posterior.kl for posterior in posteriors if posterior.kl is not None])
        # Without skip connections, the upper layers have no likelihood term.
        log_likelihoods = F.pad(reconstruction, (0, 0, 0, len(kl) - len(reconstruction)))
        loss = -compute_objective(compute_rewards(log_likelihoods, kl, config.kl_weight), config).mean()
        if config.learn_layer_weights and config.likelihood == "whole" and config.skip_connections:
            # This term has the value 0. It gives the layer weights alone the gradient of the likelihood of Eq. 1.
            thetas = self._weight_layers([posterior.theta.detach() for posterior in posteriors])
            mixture = compute_log_likelihoods(counts, thetas, [matrix.detach() for matrix in matrices], split=True)
            loss = loss - (mixture - mixture.detach()).sum(dim=0).mean()
        if self._can_cache_topic_matrices():  # The caller may modify the output, so it must not alias the cache.
            matrices = tuple(matrix.clone() for matrix in matrices)
        tables = tuple(self.apply_edits_to_topics(matrices))
        return {"loss": loss, "reconstruction": reconstruction, "kl": kl, "tables": tables}

    def _prepare_documents(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        counts: SparseCounts | None,
        embeddings: Tensor | None,
    ) -> Documents:
        config = self.config
        if counts is not None:
            documents = self.build_documents(counts) if embeddings is None else Documents(counts)
        elif input_ids is not None:
            documents = self.preprocessor.convert_padded_ids(input_ids, attention_mask)
        else:
            raise ValueError("Pass either `input_ids` or `counts`.")
        if embeddings is None and (config.static_embeddings or not config.pretrained_size):
            return documents
        expected_shape = (documents.counts.batch_size, config.pretrained_size)
        if embeddings is None or embeddings.shape != expected_shape:
            source = config.embedding_model or "the same source as in training"
            raise ValueError(f"This model requires `embeddings` of shape {expected_shape} from {source}.")
        return documents._replace(embeddings=F.normalize(upcast(embeddings), dim=1))

    def _update_prevalence(self, proportions: Tensor, topics: TopicMatrices) -> None:
        layer_sizes = self.config.num_topics
        if self.config.parents is None:
            prevalence = proportions.mean(dim=0)
        else:
            is_assigned = F.one_hot(proportions[:, : layer_sizes[0]].argmax(dim=1), layer_sizes[0])
            prevalence = accumulate_prevalence(is_assigned.float().mean(dim=0), topics.ancestors, layer_sizes)
        self.topic_shares.lerp_(prevalence.to(self.topic_shares), PREVALENCE_MOMENTUM)

    def _compute_reconstruction(
        self, counts: SparseCounts, posteriors: Sequence[LayerPosterior], topic_word_matrices: Sequence[Tensor]
    ) -> Tensor:
        thetas = [posterior.theta for posterior in posteriors]
        split = self.config.likelihood == "split"
        if split:
            thetas = self._weight_layers(thetas)
        layer_count = len(thetas) if self.config.skip_connections else 1
        return compute_log_likelihoods(counts, thetas[:layer_count], topic_word_matrices[:layer_count], split)

    def _weight_layers(self, thetas: Sequence[Tensor]) -> list[Tensor]:
        return [weight * theta for weight, theta in zip(self.decoder.compute_layer_weights(), thetas, strict=True)]

    @torch.no_grad()
    def generate(
        self,
        num_documents: int = 1,
        *,
        length: int = 100,
        topic: int | None = None,
        layer: int = -1,
        seed: int | None = None,
    ) -> Tensor:
        """Sample documents from the generative model of Eq. 1, conditioned on their length.

        Args:
            num_documents: The number of documents.
            length: The number of words in each document.
            topic: The topic of `layer` from which sampling starts. Only that layer and the finer ones generate words.
                By default, sampling starts from the prior of the network's top layer. In a model with edits, all words
                come from `topic` itself.
            layer: The layer of `topic`. Negative values count from the top.
            seed: Makes the call reproducible, and leaves the global random state unchanged.

        Returns:
            Word ids of shape `(num_documents, length)`. Their order has no meaning.

        Raises:
            ValueError: If an argument is out of range.
        """
        edited_tree = None if topic is None else self.get_edited_tree()
        sizes = self.config.num_topics if edited_tree is None else edited_tree.layer_sizes
        if num_documents < 1:
            raise ValueError(f"`num_documents` must be at least 1, got {num_documents}.")
        if length < 1:
            raise ValueError(f"`length` must be at least 1, got {length}.")
        if not -len(sizes) <= layer < len(sizes):
            raise ValueError(f"`layer` must be in [{-len(sizes)}, {len(sizes) - 1}], got {layer}.")
        if topic is not None and not 0 <= topic < sizes[layer]:
            raise ValueError(f"`topic` must be in [0, {sizes[layer] - 1}] for layer {layer}, got {topic}.")
        top_layer = len(sizes) - 1 if topic is None else layer % len(sizes)
        if edited_tree is None:
            transition_matrices = self.decoder.compute_transition_matrices()[:top_layer]
            all_topics = torch.cat(self.decoder.compute_topic_word_matrices(transition_matrices), dim=1)
            layer_weights = self.decoder.compute_layer_weights()[: top_layer + 1]
        elif topic in edited_tree.parents[top_layer]:
            all_topics = self.apply_edits_to_topics(self.get_topic_matrices().topic_word_matrices)[top_layer]
            transition_matrices, layer_weights = [], all_topics.new_ones(1)
        else:
            raise ValueError(f"An edit has removed topic {top_layer}.{topic}.")
        device = all_topics.device

        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                if device.type == "cuda":  # `torch.manual_seed` would also seed the GPUs that are not forked.
                    torch.cuda.default_generators[device.index].manual_seed(seed)
            top_theta = all_topics.new_zeros(num_documents, sizes[top_layer])
            if topic is None:
                top_theta = sample_gamma(top_theta + self.config.prior_shape)
            else:
                top_theta[:, topic] = 1
            thetas = sample_lower_layers(top_theta / top_theta.sum(dim=1, keepdim=True) * length, transition_matrices)
            mixtures = torch.cat([weight * theta for weight, theta in zip(layer_weights, thetas, strict=True)], dim=1)
            # Given their total, independent Poisson counts are multinomial.
            word_ids = [
                torch.multinomial(compute_rates(chunk, all_topics), length, replacement=True)
                for chunk in mixtures.split(GENERATION_CHUNK_SIZE)
            ]
        return torch.cat(word_ids)
