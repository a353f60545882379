from benchmarks.kernel import Kernel

SETUP = """%load_ext memguard
import memguard, time, torch, transformers as tf
from datasets import Dataset
from memguard.models import watch
watch.SECONDS_BEFORE = 0
config = tf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=50_000)
rows = Dataset.from_dict({"input_ids": [[5] * 4] * 64, "labels": [[5] * 4] * 64})
many = Dataset.from_dict({"input_ids": [[5] * 1000] * 500, "labels": [[5] * 1000] * 500})
class UntilTold(tf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        time.sleep(0.5)
        control.should_training_stop = memguard.last_report() is not None
args = tf.TrainingArguments("out", max_steps=500, eval_strategy="steps", eval_steps=10**6, disable_tqdm=True)
"""
TRAIN = """trainer = tf.Trainer(tf.GPT2LMHeadModel(config), args, None, rows, many, compute_metrics=lambda _: {})
trainer.add_callback(UntilTold())
trainer.train()
"""
BARS = """%%memguard preflight --gpu RTX 3060
from tqdm.auto import tqdm
model = tf.GPT2LMHeadModel(config).cuda()
for step in tqdm(range(100)):
    display(model(torch.ones(2, 9, dtype=torch.long).cuda()).logits.shape)
"""


def test_a_long_training_is_warned_of_its_evaluation_and_the_magic_binds_nothing(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.must_run(SETUP)
        kernel.must_run("%memguard on")
        shown = kernel.must_run(TRAIN).text
        assert "Does not fit in RAM" in shown and "in evaluation" in shown
        assert kernel.value("trainer.state.global_step") < 500
        shown = kernel.must_run(BARS).text
        assert shown.startswith("Fits on the RTX 3060") and "torch.Size" not in shown
        assert kernel.value("{'model', 'step'} & set(globals())") == set()
        assert "line 2 starts another program" in kernel.run("%%memguard preflight\n!touch made").text
        assert not (tmp_path / "made").exists()
        for line, message in (
            ("profile --gpu T4", "is for %%memguard preflight"),
            ("preflight --no-probe", "is for a map"),
        ):
            assert message in kernel.run(f"%%memguard {line}\npass").text
