"""Ten jobs, each as the cell that a user would write. `benchmarks.preflight` and `benchmarks.gpu` run them for real.

The models have real architectures and random weights, so that no download is needed.
"""

import transformers

WORDS = 30_000
# Runs before each job, with FOLDER, DEVICE and SCALE set. SCALE multiplies the batches.
SETUP = """
import numpy as np, torch, transformers as tf
from datasets import Dataset
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer
tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(f"{FOLDER}/tokenizer")
lengths = np.random.default_rng(0).integers(16, 96, 32 * SCALE)
lengths[21] = 160
texts = [" ".join(f"w{n}" for n in range(length)) for length in lengths]
tokens = Dataset.from_dict(dict(tokenizer(texts)))
def arguments(kind=tf.TrainingArguments, batch=8, **more):
    sizes = dict(per_device_train_batch_size=batch * SCALE, per_device_eval_batch_size=batch * SCALE)
    return kind(f"{FOLDER}/out", num_train_epochs=1, save_strategy="no", use_cpu=DEVICE == "cpu", **sizes, **more)
"""
JOBS = {
    "classifier": """
model = tf.AutoModelForSequenceClassification.from_pretrained(f"{FOLDER}/bert")
rows = tokens.add_column("label", [n % 2 for n in range(len(tokens))])
Trainer(model, arguments(), train_dataset=rows, processing_class=tokenizer).train()
""",
    "evaluation": """
model = tf.AutoModelForCausalLM.from_pretrained(f"{FOLDER}/gpt2")
collator = tf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
metrics = lambda found: {"top": float(found.predictions.argmax(-1).mean())}
Trainer(model, arguments(batch=4), collator, eval_dataset=tokens, compute_metrics=metrics).evaluate()
""",
    "sft": """
import peft, trl
model = tf.AutoModelForCausalLM.from_pretrained(f"{FOLDER}/llama")
args, lora = arguments(trl.SFTConfig, bf16=DEVICE != "cpu"), peft.LoraConfig(target_modules="all-linear")
rows = Dataset.from_dict({"text": texts})
trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, peft_config=lora).train()
""",
    "seq2seq": """
model = tf.AutoModelForSeq2SeqLM.from_pretrained(f"{FOLDER}/t5")
args = arguments(tf.Seq2SeqTrainingArguments, 4, gradient_accumulation_steps=2, gradient_checkpointing=True)
rows = tokens.add_column("labels", [ids[:40] for ids in tokens["input_ids"]])
tf.Seq2SeqTrainer(model, args, tf.DataCollatorForSeq2Seq(tokenizer), rows).train()
""",
    "whisper": """
model = tf.WhisperForConditionalGeneration.from_pretrained(f"{FOLDER}/whisper")
clips = [{"input_features": torch.rand(80, 3000), "labels": torch.arange(40)} for _ in range(6 * SCALE)]
tf.Seq2SeqTrainer(model, arguments(tf.Seq2SeqTrainingArguments, 2), train_dataset=clips).train()
""",
    "vit": """
model = tf.AutoModelForImageClassification.from_pretrained(f"{FOLDER}/vit")
images = [{"pixel_values": torch.rand(3, 224, 224), "labels": n % 2} for n in range(24 * SCALE)]
Trainer(model, arguments(), train_dataset=images).train()
""",
    "loop": """
model = tf.AutoModelForImageClassification.from_pretrained(f"{FOLDER}/resnet").to(DEVICE).train()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
images = TensorDataset(torch.rand(48 * SCALE, 3, 224, 224), torch.zeros(48 * SCALE, dtype=torch.long))
for pixels, labels in DataLoader(images, 16 * SCALE, shuffle=True):
    torch.nn.functional.cross_entropy(model(pixels.to(DEVICE)).logits, labels.to(DEVICE)).backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "forward": """
model, states = tf.AutoModel.from_pretrained(f"{FOLDER}/bert").to(DEVICE), []
with torch.no_grad():
    for start in range(0, 4 * len(texts), 32 * SCALE):
        batch = tokenizer((texts * 4)[start : start + 32 * SCALE], padding=True, return_tensors="pt").to(DEVICE)
        states.append(model(**batch).last_hidden_state)
""",
    "generate": """
model = tf.AutoModelForCausalLM.from_pretrained(f"{FOLDER}/gpt2").to(DEVICE)
batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
model.generate(**batch, min_new_tokens=48, max_new_tokens=48)
""",
    "pipeline": """
classify = tf.pipeline("text-classification", f"{FOLDER}/bert", tokenizer=tokenizer, device=DEVICE)
classify(texts * 2, batch_size=32 * SCALE)
""",
}


def save_models(folder, only=None):
    """They are stored in half precision and load in float32, so that no weight stays mapped from its file."""
    import tokenizers

    vocabulary = {"[PAD]": 0, "[END]": 1, **{f"w{n}": n + 2 for n in range(WORDS - 2)}}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[END]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="[PAD]",
        eos_token="[END]",
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.save_pretrained(f"{folder}/tokenizer")
    tf, small = transformers, {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    models = {
        "bert": lambda: tf.BertForSequenceClassification(tf.BertConfig(num_hidden_layers=6, **small)),
        "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=6, n_embd=384, n_head=6)),
        "llama": lambda: tf.LlamaForCausalLM(
            tf.LlamaConfig(num_hidden_layers=8, num_key_value_heads=2, **small)
        ),
        "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(num_layers=4, decoder_start_token_id=0)),
        "whisper": lambda: tf.WhisperForConditionalGeneration(tf.WhisperConfig()),
        "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**small)),
        "resnet": lambda: tf.ResNetForImageClassification(
            tf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        ),
    }
    for name in [only] if only else models:
        model = models[name]()
        model.half().save_pretrained(f"{folder}/{name}")
        model.config.dtype = "float32"
        model.config.save_pretrained(f"{folder}/{name}")
