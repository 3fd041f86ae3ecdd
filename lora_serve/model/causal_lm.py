"""One shard of a language model, in the three parts that a step runs one after another."""

from lora_kernels.interface import Backend
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.plan import Ints
from lora_serve.model.build_context import BuildContext
from lora_serve.model.decoder import Decoder
from lora_serve.model.forward_batch import Embeddings, InputIds
from lora_serve.model.layers.embedding import Embedding
from lora_serve.model.layers.lm_head import LMHead
from lora_serve.model.layers.per_layer_input import PerLayerEmbedding
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import upload


class CausalLM:
    """Holds the weights: `embed`, then `decoder`, then `lm_head`.

    Only the decoder is ever recorded or captured. The two ends may use torch freely, and do so for
    the adapters that replace rows or add tokens.
    """

    def __init__(self, context: BuildContext) -> None:
        self.shard = context.shard
        self.tp_group = context.tp_group
        self._embed_tokens = Embedding(context, Role.EMBEDDING, context.spec.embedding_multiplier)
        self._embed_positions = None
        if Site(Role.POSITIONS) in context.spec.sites:
            self._embed_positions = Embedding(context, Role.POSITIONS)
        self._embed_per_layer = None
        if Site(Role.PER_LAYER_EMBEDDING) in context.spec.sites:
            self._embed_per_layer = PerLayerEmbedding(context)
        # The largest weight loads while memory is still free for its copies on the way.
        self.lm_head = LMHead(context)
        self.decoder = Decoder(context)

    def embed(
        self, input_ids: InputIds, positions: Ints, loras: LoRABatch, backend: Backend
    ) -> Embeddings:
        """Return the decoder's input."""
        hidden_states = self._embed_tokens(input_ids, loras, backend)
        if self._embed_positions:
            rows = InputIds(positions, upload(backend.device, positions), int(positions.max()) + 1)
            hidden_states += self._embed_positions(rows, loras, backend)
        if self._embed_per_layer:
            per_layer_inputs = self._embed_per_layer(input_ids, hidden_states, loras, backend)
            return Embeddings(hidden_states, per_layer_inputs)
        return Embeddings(hidden_states)
