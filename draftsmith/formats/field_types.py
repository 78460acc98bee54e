"""The types of the fields of a head's config.json that we read ourselves. transformers checks the rest."""

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt


class FieldTypes(BaseModel):
    """Trainers nest the same names differently, so one model serves every level."""

    model_config = ConfigDict(strict=True)

    architectures: list[str] | None = None
    name_or_path: str | None = None
    draft_vocab_size: PositiveInt | None = None
    speculative_tokens: PositiveInt = 3
    rope_type: str = "default"
    rope_theta: PositiveFloat | None = None
    hidden_size: PositiveInt = 1
    intermediate_size: PositiveInt = 1
    vocab_size: PositiveInt = 1
    num_attention_heads: PositiveInt = 1
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    aux_hidden_states_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None
    layer_ids: list[int] | None = None

    transformer_layer_config: "FieldTypes | None" = None
    rope_parameters: "FieldTypes | None" = None
    rope_scaling: "FieldTypes | None" = None
    eagle_config: "FieldTypes | None" = None
    speculators_config: "FieldTypes | None" = None
    proposal_methods: "list[FieldTypes] | None" = None
    verifier: "FieldTypes | None" = None
    draftsmith_verifier: "FieldTypes | None" = None
