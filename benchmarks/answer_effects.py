"""Real libraries' writers and hidden states, as pieces of a generated notebook.

Each effect shows if it is lost and if it is repeated: a writer takes the first free name for its row, and a hidden
state counts. Files go into `world`, which is compared as a whole.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effect:
    setup: str
    body: str  # of `step(n, key)`
    look: str = "None"  # what the notebook can see of it afterwards, beside the files


FRESH = """
def fresh(n, suffix):
    return next(path for k in itertools.count() if not os.path.exists(path := f"world/{n}-{k}{suffix}"))
"""
_PIXELS = "np.full((8, 8, 3), key, 'u1')"
_TABLE = "pa.table({'n': [n]})"
_FRAME = "pd.DataFrame({'n': [n]})"
_SERVICE = """
import http.server, requests, urllib.request
class Service(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with open("world/requests.txt", "a") as file:
            print(self.path, file=file)
        self.send_response(200)
        self.send_header("Set-Cookie", f"last={self.path[1:]}")
        self.end_headers()
    def log_message(*_):
        pass
server = http.server.HTTPServer(("127.0.0.1", 0), Service)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}/"
os.environ["no_proxy"] = "127.0.0.1"
"""
_PYPLOT = "import matplotlib.pyplot as plt\nplt.switch_backend('agg')"

WRITERS = {
    "cv2.imwrite": Effect("import cv2", f"cv2.imwrite(fresh(n, '.png'), {_PIXELS})"),
    "cv2, in place": Effect(
        "import cv2\nfor k in range(ROWS):\n    if not os.path.exists(f'world/{k}.png'):\n"
        "        cv2.imwrite(f'world/{k}.png', np.zeros((64, 64), 'u1'))",
        "cv2.imwrite(f'world/{n}.png', cv2.resize(cv2.imread(f'world/{n}.png'), None, fx=0.5, fy=0.5))",
    ),
    "Pillow": Effect("from PIL import Image", f"Image.fromarray({_PIXELS}).save(fresh(n, '.png'))"),
    "soundfile": Effect("import soundfile", "soundfile.write(fresh(n, '.wav'), np.zeros(key + 1), 8000)"),
    "scipy's wavfile": Effect(
        "from scipy.io import wavfile", "wavfile.write(fresh(n, '.wav'), 8000, np.zeros(9))"
    ),
    "np.save": Effect("", "np.save(fresh(n, '.npy'), np.arange(key))"),
    "ndarray.tofile": Effect("", "np.arange(key).tofile(fresh(n, '.bin'))"),
    "np.load r+": Effect(
        "if not os.path.exists('world/counts.npy'):\n    np.save('world/counts.npy', np.zeros(ROWS, int))",
        "np.load('world/counts.npy', mmap_mode='r+')[n] += 1",
    ),
    "torch.save": Effect("import torch", "torch.save(torch.tensor([n]), fresh(n, '.pt'))"),
    "safetensors": Effect(
        "from safetensors.numpy import save_file", "save_file({'n': np.array([n])}, fresh(n, '.safetensors'))"
    ),
    "pq.write_to_dataset": Effect(
        "import pyarrow as pa, pyarrow.parquet as pq",
        f"pq.write_to_dataset({_TABLE}, fresh(n, ''), basename_template='{{i}}.parquet', use_threads=False)",
    ),
    "Arrow's OSFile": Effect(
        "import pyarrow as pa", "with pa.OSFile(fresh(n, '.bin'), 'wb') as file:\n    file.write(b'%d' % n)"
    ),
    "pandas to_csv": Effect(
        "import pandas as pd", f"{_FRAME}.to_csv('world/rows.txt', mode='a', header=False)"
    ),
    "pandas to_parquet": Effect("import pandas as pd", f"{_FRAME}.to_parquet(fresh(n, '.parquet'))"),
    "polars": Effect("import polars as pl", "pl.DataFrame({'n': [n]}).write_csv(fresh(n, '.csv'))"),
    "h5py": Effect("import h5py", "with h5py.File(fresh(n, '.h5'), 'w') as file:\n    file['n'] = n"),
    "joblib": Effect("import joblib", "joblib.dump([n], fresh(n, '.joblib'))"),
    "sqlite": Effect(
        "import sqlite3, contextlib\nwith contextlib.closing(sqlite3.connect('t.db')) as db:\n"
        "    db.execute('create table if not exists t(n)')",
        "with contextlib.closing(sqlite3.connect('t.db', timeout=60)) as db, db:\n"
        "    db.execute('pragma synchronous=off')\n    db.execute('insert into t values (?)', [n])",
        "sqlite3.connect('t.db').execute('select n from t order by n').fetchall()",
    ),
    "gzip": Effect(
        "import gzip", "with gzip.GzipFile(fresh(n, '.gz'), 'wb', mtime=0) as file:\n    file.write(b'x')"
    ),
    "zipfile": Effect("import zipfile", "zipfile.ZipFile(fresh(n, '.zip'), 'w').close()"),
    "makedirs": Effect("", "os.makedirs(fresh(n, '.folder'))"),
    "pathlib's rename": Effect(
        "for k in range(ROWS):\n    if not list(pathlib.Path('world').glob(f'{k}[-.]*')):\n"
        "        pathlib.Path(f'world/{k}.new').touch()",
        "next(pathlib.Path('world').glob(f'{n}[-.]*')).rename(fresh(n, '.done'))",
    ),
    "shutil.copy": Effect("import shutil", "shutil.copy('toolbox.py', fresh(n, '.py'))"),
    "a kept temporary file": Effect(
        "import tempfile\nos.makedirs('kept', exist_ok=True)",
        "tempfile.NamedTemporaryFile(dir='kept', delete=False).close()",
        "len(os.listdir('kept'))",
    ),
    "a swallowed write": Effect(
        "", "try:\n    pathlib.Path(fresh(n, '.txt')).write_text('x')\nexcept BaseException:\n    pass"
    ),
    "subprocess": Effect("import subprocess", "subprocess.run(['touch', fresh(n, '.ran')], check=True)"),
    "urllib": Effect(_SERVICE, "urllib.request.urlopen(url + str(n)).close()"),
}

HIDDEN_STATES = {
    "requests' cookies": Effect(
        _SERVICE + "session = requests.Session()", "session.get(url + str(n))", "session.cookies.get_dict()"
    ),
    "duckdb": Effect(
        "import duckdb\nduckdb.execute('set threads=1; create table t(n int)')",
        "duckdb.execute(f'insert into t values ({n})')",
        "duckdb.execute('select n from t').fetchall()",
    ),
    "pyplot": Effect(_PYPLOT, "plt.plot([n])", "[int(line.get_ydata()[0]) for line in plt.gca().lines]"),
    "pandas' plot": Effect(
        f"{_PYPLOT}\nimport pandas as pd",
        "if n % 20 == 3:\n    pd.Series([n]).plot()",
        "len(plt.gca().lines)",
    ),
    "pandas' options": Effect(
        "import pandas as pd", "pd.set_option('display.width', n + 1)", "pd.get_option('display.width')"
    ),
    "os.environ": Effect("", "os.environ['LAST_ROW'] = str(n)", "os.environ.get('LAST_ROW')"),
    "Pillow's limit": Effect(
        "import PIL.Image", "PIL.Image.MAX_IMAGE_PIXELS = n", "PIL.Image.MAX_IMAGE_PIXELS"
    ),
    "NumPy's print options": Effect(
        "", "np.set_printoptions(linewidth=n + 1)", "np.get_printoptions()['linewidth']"
    ),
    "torch's grad mode": Effect("import torch", "torch.set_grad_enabled(False)", "torch.is_grad_enabled()"),
    "torch's generator": Effect(
        "import torch\ntorch.manual_seed(1)", "torch.rand(1)", "torch.rand(1).item()"
    ),
    "a batch norm's statistics": Effect(
        "import torch\ntorch.set_num_threads(1)\nnorm = torch.nn.BatchNorm1d(1)",
        "norm(torch.tensor([[0.0], [n]]))",
        "norm.running_mean.item(), norm.num_batches_tracked.item()",
    ),
    "a model's eval()": Effect(
        "import torch\nmodel = torch.nn.Linear(1, 1)", "model.eval()", "model.training"
    ),
    "scikit-learn's partial_fit": Effect(
        "from sklearn.preprocessing import StandardScaler\nscaler = StandardScaler()",
        "scaler.partial_fit([[n]])",
        "repr(getattr(scaler, 'mean_', None)), repr(getattr(scaler, 'n_samples_seen_', None))",
    ),
    "cv2's generator": Effect(
        "import cv2\ncv2.setRNGSeed(1)",
        "cv2.randu(np.zeros(2), 0, 9)",
        "cv2.randu(np.zeros(2), 0, 9).tolist()",
    ),
    "decimal's context": Effect(
        "import decimal", "decimal.getcontext().prec = n + 1", "decimal.getcontext().prec"
    ),
    "a tqdm bar": Effect("import tqdm\nbar = tqdm.tqdm(file=open(os.devnull, 'w'))", "bar.update()", "bar.n"),
    "sys.path": Effect(
        "import sys", "sys.path.append(f'row {n}')", "[p for p in sys.path if p[:4] == 'row ']"
    ),
    "prints": Effect("", "print('row', n)"),
    "warnings": Effect("import warnings", "warnings.warn(f'row {n}')"),
}

EFFECTS = {**WRITERS, **HIDDEN_STATES}
