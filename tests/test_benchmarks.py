from dataclasses import replace

import pytest
import transformers

from benchmarks import synthetic, workloads
from jaxmem.capacity.model_configs import KNOWN_MODEL_CONFIGS
from jaxmem.hf.configs import read_decoder_config


@pytest.mark.parametrize("shape", KNOWN_MODEL_CONFIGS)
def test_transformers_config_round_trips(shape, tmp_path):
    synthetic.create_transformers_config(KNOWN_MODEL_CONFIGS[shape]).save_pretrained(tmp_path)
    config = read_decoder_config(tmp_path)
    assert config.rope.rope_theta == KNOWN_MODEL_CONFIGS[shape].rope.rope_theta
    assert replace(config, rope=KNOWN_MODEL_CONFIGS[shape].rope) == KNOWN_MODEL_CONFIGS[shape]


def test_generated_tokenizer_decodes_each_id_and_fits_every_workload(tmp_path):
    synthetic.save_tokenizer(replace(KNOWN_MODEL_CONFIGS["Qwen3-0.6B"], vocab_size=8192), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == 8192 - synthetic.UNUSED_EMBEDDING_ROWS
    assert all(tokenizer.decode([token_id]) for token_id in range(len(tokenizer)))
    for workload in (*workloads.WORKLOADS, workloads.FULL_BATCH):
        prompts = workloads.make_prompts(workload, tokenizer, 0)
        assert {len(workloads.encode_prompt(tokenizer, prompt)) for prompt in prompts} == {workload.prompt_tokens}
