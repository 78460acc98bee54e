"""What draftsmith believes of vLLM releases that cannot run here, checked against their source."""

import json

import pytest

from draftsmith.engine.architectures import WITH_EAGLE3, WITHOUT_EAGLE3
from draftsmith.formats.config import NORM_FLAGS, to_config
from draftsmith.formats.folder import Pairing
from draftsmith.heads.eagle3.model import HEAD_FLAGS
from tests.engine import sources
from tests.support.heads import SMALL, with_flags

pytestmark = pytest.mark.vllm
EMBEDDING_MODELS = {"GteModel", "JinaEmbeddingsV3Model", "LlamaModel", "MistralModel", "Qwen2Model"}


def test_the_architectures_are_those_of_vllm_0_36(tmp_path):
    support = sources.eagle3_support(sources.download("0.36.0", tmp_path))
    assert {name for name in support if support[name]} - EMBEDDING_MODELS == WITH_EAGLE3
    assert {name for name in support if not support[name]} == WITHOUT_EAGLE3


def test_the_converter_of_the_oldest_vllm_for_the_default_head_keeps_every_norm_flag(tmp_path):
    converter = {}
    exec(sources.download("0.23.0", tmp_path).read("vllm/transformers_utils/configs/speculators/algos.py"), converter)

    def converted(config):
        config = json.loads(json.dumps(config))
        converter["update_eagle3"](config, config["transformer_layer_config"])
        return {flag: config["transformer_layer_config"].get(flag, False) for flag in NORM_FLAGS}

    for flags in ([], ["fc_norm", "norm_output"], *([flag] for flag in HEAD_FLAGS)):
        config = to_config(with_flags(SMALL, flags), "speculators", "bfloat16", Pairing("owner/verifier", []))
        assert converted(config) == {flag: flag in flags for flag in NORM_FLAGS}

    # The test can fail: the converter does lose a flag that stands only at the top level.
    config["fc_norm"] = True
    del config["transformer_layer_config"]["fc_norm"]
    assert not converted(config)["fc_norm"]
