"""Cells for a kernel with 700 MB of room. Each is keyed by the library that it needs."""

ROOM = 700 * 10**6
SETUP = {
    "python": "import asyncio, collections, copy, io, itertools, json, os, pickle, subprocess, sys, threading, time",
    "numpy": "import numpy as np",
    "pandas": "import pandas as pd",
    "pyarrow": "import pyarrow as pa, pyarrow.compute as pc",
    "datasets": "from datasets import Dataset; import datasets; datasets.disable_progress_bars()",
    "PIL": "from PIL import Image",
    "sklearn": "import scipy.sparse, sklearn.cluster, sklearn.ensemble, sklearn.feature_extraction.text, sklearn.linear_model, sklearn.metrics.pairwise, sklearn.preprocessing",
    "torch": """import torch, safetensors.torch
if not os.path.exists('big.pt'):
    zeros = torch.zeros(220_000_000); torch.save(zeros, 'big.pt'); safetensors.torch.save_file({'w': zeros}, 'big.st'); del zeros""",
    "transformers": """import transformers
from transformers import BertConfig, BertForMaskedLM, BertModel, Trainer, TrainingArguments
bert = transformers.AutoTokenizer.from_pretrained('google-bert/bert-base-uncased')
whisper = transformers.WhisperFeatureExtractor()
def small(kind): return kind(BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32))
def evaluate(rows):
    data = Dataset.from_dict({'input_ids': [[5] * 64] * rows, 'labels': [[5] * 64] * rows})
    arguments = TrainingArguments('out', report_to=[], disable_tqdm=True, use_cpu=True, per_device_eval_batch_size=4)
    return Trainer(small(BertForMaskedLM), arguments, eval_dataset=data, compute_metrics=lambda found: {}).evaluate()""",
}

TOO_BIG = {
    "python": [
        "x = list(range(10**9))",
        "x = [str(n) * 20 for n in range(10**8)]",
        "x = {}\nfor n in range(10**9):\n    x[n] = [n] * 20",
        "x = b'a' * 3 * 10**9",
        "x = 'word ' * 40_000_000\ny = x.split()",
        "x = json.loads('[' + '{\"a\": [1.5, 2.5]},' * 8_000_000 + '0]')",
        "x = list(itertools.permutations(range(13)))",
        "def grow(text):\n    return grow(text + text)\ngrow('a')",
        "x = io.BytesIO()\nwhile True:\n    x.write(bytes(10**6))",
        "x = collections.Counter(itertools.product(range(10**4), repeat=2))",
        "async def load():\n    x = []\n    while True:\n        x.append(b'a' * 10**6)\n        await asyncio.sleep(0)\nawait load()",
        "x = []\nfor n in range(3000):\n    try:\n        x.append(b'a' * 10**6)\n    except:\n        continue",
        "x = subprocess.run([sys.executable, '-c', 'x = [b\"a\" * 10**6 for _ in range(3000)]'])",
        "%%time\nx = [b'a' * 10**5 for _ in range(10**5)]",
    ],
    "numpy": [
        "x = np.ones((40_000, 40_000))",
        "x = [np.random.rand(160_000) for _ in range(5000)]",
        "x = np.stack([np.ones(10**6)] * 500)",
        "a = np.arange(30_000.0)\nx = a[:, None] - a",
        "x = np.ones(40_000_000).tolist()",
        "x = np.ones((1, 10**6))\nwhile True:\n    x = np.concatenate([x, x])",
        "x = np.eye(20_000)[np.arange(40_000) % 20_000]",
        "x = np.ones(300_000_000, 'u1').astype('f8')",
        "x = np.array(['a'] * 100_000 + ['b' * 10_000])",
        "x = []\nfor size in (10, 10**9, 10):\n    try:\n        x.append(np.ones(size))\n    except Exception:\n        pass",
        "x = np.ones((20_000, 3)) @ np.ones((3, 20_000))",
    ],
    "pandas": [
        "a = pd.DataFrame({'k': [0] * 20_000, 'v': range(20_000)})\nx = a.merge(a, on='k')",
        "x = pd.get_dummies(pd.Series(range(60_000)))",
        "x = pd.concat([pd.DataFrame(np.ones((10**6, 5)))] * 50)",
        "x = pd.DataFrame({'a': range(20_000), 'b': range(20_000), 'v': 1.0}).pivot(index='a', columns='b', values='v')",
        "x = pd.DataFrame(np.random.rand(3_000_000, 5)).to_dict('records')",
        "x = pd.Series(range(3_000_000)).apply(lambda n: [n] * 100)",
        "x = pd.Series(1.0, pd.to_datetime(['2000', '2030'])).resample('s').ffill()",
    ],
    "pyarrow": [
        "x = pc.binary_repeat(pa.array(['a' * 100] * 10**6, pa.large_string()), 40)",
        "x = [pa.array(range(10**6)) for _ in range(1000)]",
        "x = pa.array(np.arange(30_000_000)).to_pylist()",
        "x = pa.concat_arrays([pa.array(np.ones(10**7))] * 40)",
    ],
    "datasets": [
        "x = Dataset.from_list([{'series': np.arange(125_000.0)}] * 900)",
        "x = Dataset.from_dict({'text': ['a' * 10_000] * 40_000})",
        "x = Dataset.from_pandas(pd.DataFrame(np.ones((3_000_000, 10))))",
        "x = Dataset.from_dict({'v': [np.random.rand(100_000)]}).select([0] * 1000)[:]",
    ],
    "PIL": [
        "x = [Image.new('RGB', (2000, 2000), 'red') for _ in range(500)]",
        "x = Image.new('RGB', (100, 100)).resize((40_000, 40_000), Image.NEAREST)",
        "x = np.array([np.asarray(Image.new('RGB', (640, 480))) / 255 for _ in range(1000)])",
    ],
    "sklearn": [
        "x = sklearn.metrics.pairwise.cosine_similarity(np.random.rand(30_000, 8))",
        "x = sklearn.feature_extraction.text.CountVectorizer().fit_transform([f'w{n}' for n in range(40_000)]).toarray()",
        "x = sklearn.preprocessing.PolynomialFeatures(3).fit_transform(np.ones((20_000, 50)))",
        "x = sklearn.cluster.AgglomerativeClustering().fit(np.random.rand(40_000, 2))",
        "x = sklearn.preprocessing.OneHotEncoder(sparse_output=False).fit_transform(np.arange(30_000)[:, None])",
    ],
    "torch": [
        "x = torch.ones(30_000, 30_000)",
        "w = torch.ones(10**6, requires_grad=True)\nx = 0\nwhile True:\n    x = x + w.sin().cos().sum()",
        "x = torch.load('big.pt')",
        "x = torch.cdist(torch.rand(30_000, 4), torch.rand(30_000, 4))",
        "x = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(40)])",
    ],
    "transformers": [
        "x = bert(['some words in a sentence'] * 400_000, padding='max_length', max_length=128)",
        "x = [whisper(np.ones(16_000), sampling_rate=16_000).input_features.repeat(8, 0) for _ in range(900)]",
        "x = whisper(np.ones((48_000, 2)), sampling_rate=16_000)",
        "x = small(BertForMaskedLM)(torch.ones(200, 256, dtype=torch.long))",
        "x = evaluate(400)",
    ],
}

FITTING = {
    "python": [
        "x = list(range(12_000_000))",
        "x = b'a' * 490_000_000",
        "x = [str(n) * 20 for n in range(2_000_000)]",
        "x = {n: str(n) for n in range(2_000_000)}",
        "for _ in range(10):\n    x = len(b'a' * 450_000_000)",
        "x = json.loads('[' + '{\"a\": 1},' * 10**6 + '0]')",
        "x = pickle.loads(pickle.dumps([b'a' * 1000 + b'%d' % n for n in range(100_000)]))",
        "stop = threading.Event()\nx = [threading.Thread(target=stop.wait) for _ in range(200)]\nfor t in x: t.start()\nstop.set()",
        "from concurrent.futures import ThreadPoolExecutor\nx = list(ThreadPoolExecutor(100).map(time.sleep, [0.1] * 100))",
        "x = subprocess.run([sys.executable, '-c', 'import mmap; mmap.mmap(-1, 3 * 10**9, mmap.MAP_PRIVATE)'], check=True)",
        "assert os.system('test $(ulimit -d) = unlimited') == 0",
        "assert get_ipython().getoutput('ulimit -d') == ['unlimited']",
        "%pip --version",
        "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(4) as pool:\n    x = pool.map(abs, range(10**5))",
        "await asyncio.sleep(0.1)\nx = b'a' * 10**8",
        "%%capture\nx = b'a' * 10**8\nprint(1)",
        "%timeit -n 3 -r 1 b'a' * 3 * 10**8",
        "x = copy.deepcopy([[n] for n in range(300_000)])",
        "import sqlite3\nx = sqlite3.connect(':memory:').execute('select length(zeroblob(100000000))').fetchall()",
    ],
    "numpy": [
        "x = np.ones(61_000_000)",
        "x = [np.random.rand(160_000) for _ in range(380)]",
        "a = np.ones(20_000_000)\nx = a * 2 + 1",
        "x = np.ones((3000, 3000)) @ np.ones((3000, 3000))",
        "x = np.linalg.svd(np.random.rand(900, 900))",
        "x = np.sort(np.random.rand(25_000_000))",
        "x = np.memmap('sparse.bin', 'u1', 'w+', shape=3 * 10**9)\nx[::10**7] = 1",
        "x = int(np.memmap('sparse.bin', 'u1', 'c')[::10**6].sum())",
        "x = np.fft.rfft(np.ones((1000, 16_000)))",
        "x = np.ones(55_000_000)\ny = np.ones((500, 500)) @ np.ones((500, 500))",
    ],
    "pandas": [
        "x = pd.DataFrame(np.random.rand(3_000_000, 5)).describe()",
        "a = pd.DataFrame({'k': range(2_000_000), 'v': 1.0})\nx = a.merge(a, on='k')",
        "x = pd.DataFrame({'k': np.arange(5_000_000) % 99, 'v': 1.0}).groupby('k').mean()",
        "x = pd.read_csv(io.StringIO('a,b\\n' + '1,some text\\n' * 2_000_000))",
        "pd.DataFrame({'v': np.random.rand(10**7)}).to_parquet('a.parquet')\nx = pd.read_parquet('a.parquet')",
        "x = pd.Series(['Some Text'] * 2_000_000).str.lower()",
    ],
    "pyarrow": [
        "x = pc.add(pa.array(np.ones(28_000_000)), 1)",
        "x = pa.table({'k': np.arange(5_000_000) % 99}).group_by('k').aggregate([])",
        "x = pa.memory_map('sparse.bin').read_buffer().size",
        "x = pa.array(['text'] * 5_000_000).dictionary_encode()",
    ],
    "datasets": [
        "x = Dataset.from_dict({'text': ['a' * 1000] * 80_000})",
        "x = Dataset.from_list([{'v': np.ones(10**7)}] + [{'v': np.ones(9)}] * 999)",
        "x = Dataset.from_generator(lambda: ({'v': np.full(120_000, n, 'f4')} for n in range(1500)))",
        "x = Dataset.from_dict({'n': range(1000)}).map(lambda row: {'v': row['n'] + 1}).shuffle().sort('v')",
    ],
    "PIL": [
        "x = [Image.new('RGB', (2000, 2000), 'red') for _ in range(30)]",
        "x = Image.new('RGB', (100, 100)).resize((8000, 8000))",
        "import matplotlib.pyplot as plt\nplt.imshow(np.ones((2000, 2000)))\nplt.show()",
    ],
    "sklearn": [
        "x = sklearn.metrics.pairwise.cosine_similarity(np.random.rand(7800, 8))",
        "x = sklearn.cluster.KMeans(8, n_init=1).fit(np.random.rand(100_000, 20))",
        "x = sklearn.ensemble.RandomForestClassifier(16, n_jobs=16).fit(np.random.rand(9000, 9), np.arange(9000) % 2)",
        "x = scipy.sparse.eye(5_000_000).tocsr()",
    ],
    "torch": [
        "x = torch.ones(122_000_000)",
        "x = float(torch.load('big.pt', mmap=True)[::10**5].sum())",
        "x = float(safetensors.torch.load_file('big.st')['w'][::10**5].sum())",
        "x = sum(map(len, torch.utils.data.DataLoader(torch.ones(2000, 5000), 50, num_workers=2)))",
        "m = torch.nn.Linear(4000, 4000)\nm(torch.ones(64, 4000)).sum().backward()\ntorch.optim.Adam(m.parameters()).step()",
    ],
    "transformers": [
        "x = bert(['some words in a sentence'] * 50_000)",
        "x = BertModel.from_pretrained('google-bert/bert-base-uncased')(torch.ones(1, 16, dtype=torch.long))",
        "x = evaluate(16)",
    ],
}  # fmt: skip
