"""TRL's SFTTrainer prepares a chat dataset. The cell is unchanged, and its maps are TRL's own."""

import contextlib
import io

import datasets
from IPython.core.interactiveshell import InteractiveShell

from benchmarks import data, workloads

ROWS = 30_000
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CELL = """
settings = SFTConfig(folder, use_cpu=True, bf16=False, report_to=[], dataset_num_proc=num_proc)
prepared = SFTTrainer(model, settings, train_dataset=chats, processing_class=tokenizer).train_dataset
"""


def chats(rows):
    texts = data.many_texts(2 * rows).to_pylist()
    turns = zip(texts[::2], texts[1::2])
    return {
        "messages": [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in turns]
    }


def notebook(folder, rows):
    """A function that runs the cell, under the magic or not, and returns the prepared dataset."""
    from transformers import GPT2Config, GPT2LMHeadModel
    from trl import SFTConfig, SFTTrainer

    datasets.disable_caching()
    tokenizer = workloads.tokenizer("openai-community/gpt2")
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "memguard")
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
    dataset = data.on_disk(folder / f"rows-{rows}", lambda: chats(rows))
    shell.push({"SFTConfig": SFTConfig, "SFTTrainer": SFTTrainer, "folder": str(folder / "trainer")})
    shell.push({"model": model, "tokenizer": tokenizer, "chats": dataset})

    def run(*, guarded, num_proc=None):
        shell.push({"num_proc": num_proc})
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell("%%memguard" * guarded + CELL).raise_error()
        return shell.user_ns["prepared"]

    return run


def rows_of(prepared):
    """Joined, since a slice pickles all of its buffer."""
    return prepared.with_format("arrow")[:].combine_chunks()
