"""Reference log-probabilities for DPO, against those of trl's own trainer on its own tokens."""

import datasets
import pytest

import onnxloss
from support import chats, corpora

pytestmark = pytest.mark.slow


def test_they_equal_trls(chat, tmp_path):
    from trl import DPOConfig, DPOTrainer

    rows = [
        {
            "prompt": chats.conversation(prompt),
            "chosen": [{"role": "assistant", "content": reply}],
            "rejected": [{"role": "assistant", "content": f"{reply[:5]} no"}],
        }
        for prompt, reply in zip(corpora.texts(4), corpora.texts(8)[4:], strict=True)
    ]
    settings = DPOConfig(
        tmp_path, precompute_ref_log_probs=True, max_length=None, use_cpu=True, bf16=False, report_to=[]
    )
    trainer = DPOTrainer(str(chat.source), args=settings, train_dataset=datasets.Dataset.from_list(rows))
    tokenised = trainer.train_dataset
    found = onnxloss.score(
        chat.model, tokenised, ids=True, context_field="prompt_ids", choices="chosen_ids,rejected_ids"
    )
    for row in found.results:
        assert row["choice_nll"] == pytest.approx([-row["ref_chosen_logps"], -row["ref_rejected_logps"]], abs=1e-3)
    assert len(found.results) == len(rows)
