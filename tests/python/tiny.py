"""Tiny random models of real architectures, and batches for them."""

from typing import Any

import tokenizers
import torch
import transformers as hf

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
IMAGE, IMAGE_START = 60, 61


def config_of(kind: str) -> tuple[type, Any]:
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "spatial_merge_size": 1}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    whisper = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    return {
        "llama": lambda: (hf.LlamaForCausalLM, hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
        "classifier": lambda: (hf.LlamaForSequenceClassification, hf.LlamaConfig(**DECODER)),
        "gemma2": lambda: (hf.Gemma2ForCausalLM, hf.Gemma2Config(**DECODER, head_dim=8)),
        "mixtral": lambda: (hf.MixtralForCausalLM, hf.MixtralConfig(**DECODER, num_local_experts=4)),
        "bert": lambda: (hf.BertForMaskedLM, hf.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=64)),
        "t5": lambda: (
            hf.T5ForConditionalGeneration,
            hf.T5Config(
                vocab_size=64,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=4,
                dropout_rate=0,
                decoder_start_token_id=0,
            ),
        ),
        "vit": lambda: (hf.ViTForImageClassification, hf.ViTConfig(**SIZES, image_size=8, patch_size=4)),
        "whisper": lambda: (
            hf.WhisperForConditionalGeneration,
            hf.WhisperConfig(
                **whisper,
                vocab_size=64,
                d_model=16,
                num_mel_bins=4,
                max_source_positions=6,
                pad_token_id=0,
                bos_token_id=1,
                eos_token_id=2,
                decoder_start_token_id=1,
            ),
        ),
        "qwen2_vl": lambda: (
            hf.Qwen2VLForConditionalGeneration,
            hf.Qwen2VLConfig(
                text_config=DECODER | rope,
                vision_config=vision,
                image_token_id=IMAGE,
                vision_start_token_id=IMAGE_START,
                vision_end_token_id=62,
                video_token_id=63,
            ),
        ),
    }[kind]()


def model(kind: str, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    architecture, config = config_of(kind)
    return architecture(config)


def samples(kind: str, count: int) -> list[dict[str, torch.Tensor]]:
    """Their numbers of labelled tokens differ."""
    torch.manual_seed(1)
    made = []
    for number in range(count):
        tokens = torch.randint(3, 60, (8,))
        labels = tokens.masked_fill(torch.arange(8) > 2 + number % 6, -100)
        made.append(
            {
                "vit": {"pixel_values": torch.randn(3, 8, 8), "labels": tokens[0] % 2},
                "classifier": {"input_ids": tokens, "labels": tokens[0] % 2},
                "whisper": {"input_features": torch.randn(4, 12), "labels": labels},
            }.get(kind, {"input_ids": tokens, "labels": labels})
        )
    return made


def batch(kind: str, count: int = 2) -> dict[str, torch.Tensor]:
    return torch.utils.data.default_collate(samples(kind, count))


def tokenizer() -> hf.PreTrainedTokenizerFast:
    """Each number is its own token."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")
