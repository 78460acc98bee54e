"""How vLLM would pick the verifier's tokens: its generation config, at some temperature."""

from dataclasses import dataclass, replace
from typing import Any, Self

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

from draftsmith.downloads import loading
from draftsmith.recipe.schema import VerifierSettings

# What vLLM takes from a generation config, beside the temperature.
PUBLISHED = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Decoding:
    stop: list[int]
    max_tokens: int
    draft_tokens: int
    published: dict[str, float]  # the generation config's settings among PUBLISHED
    temperature: float = 0.0

    @property
    def options(self) -> dict[str, float]:
        """Those that have an effect at this temperature."""
        return {key: value for key, value in self.published.items() if self.temperature or key.endswith("_penalty")}

    def beside_a_head(self, temperature: float) -> Self:
        """vLLM then samples only without min-p."""
        return replace(
            self, temperature=temperature, published={k: v for k, v in self.published.items() if k != "min_p"}
        )


def read_generation_config(verifier: VerifierSettings, config: PreTrainedConfig) -> GenerationConfig:
    """transformers raises the same error for a file that is absent and for one that is damaged."""
    optional = {"_raise_exceptions_for_missing_entries": False}
    with loading(f"the generation config of '{verifier.name}'", "Mend that file, or remove it."):
        if cached_file(verifier.name, "generation_config.json", revision=verifier.revision, **optional):
            return GenerationConfig.from_pretrained(verifier.name, revision=verifier.revision)
    return GenerationConfig.from_model_config(config)


def greedy_decoding(published: GenerationConfig, tokenizer: Any, max_tokens: int, draft_tokens: int) -> Decoding:
    configured = published.eos_token_id
    stop = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    options = {key: getattr(published, key) for key in PUBLISHED if getattr(published, key, None)}
    return Decoding([token for token in stop if token is not None], max_tokens, draft_tokens, options)
