"""Each command as a whole process, beside a script that does the same job."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

from bench.matrices import make_distances, make_features, make_sample_ids
from bench.timing import make_command, make_script
from gpu_pe.io.writers import write_matrix, write_table

READ = """
import numpy as np, pandas as pd, plain
read = lambda path: pd.read_csv(path, sep="\\t", index_col=0)
write = lambda path, values: pd.DataFrame(values, frame.index).to_csv(path, sep="\\t")
"""
MATRIX = READ + "frame = read('d.tsv'); d = frame.to_numpy()\n"
LABELS = MATRIX + "y = pd.factorize(read('labels.tsv').site[frame.index])[0]\n"
PCOA = """
import skbio
result = skbio.stats.ordination.pcoa(skbio.DistanceMatrix.read("d.tsv"), dimensions=10)
result.samples.to_csv("coordinates.tsv", sep="\\t")
result.eigvals.to_csv("eigenvalues.tsv", sep="\\t")
"""
EMBED = """
if len(d) < 1000:
    values, vectors = (part[..., -10:] for part in np.linalg.eigh(plain.double_center(d)))
else:
    from scipy.sparse.linalg import eigsh
    values, vectors = eigsh(plain.double_center(d), 10, tol=1e-8)
write("coordinates.tsv", vectors * np.sqrt(abs(values)))
"""
PROJECT = """
model = np.load("model/model.npz")
write("placed.tsv", (model["diagonal"] - d * d) @ (model["coordinates"] / model["eigenvalues"]) / 2)
"""
AFFINE = "_, own, means = plain.compute_centroid_terms(d * d, y); write('affine.tsv', means - own)"
GROUPS = """
from skbio.stats.distance import DistanceMatrix, permanova, permdisp
d = DistanceMatrix(d)
print(permanova(d, y), permdisp(d, y, test="centroid", method="fsvd"))
"""
CLASSIFY = """
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import LinearSVC
for train, test in StratifiedKFold(shuffle=True, random_state=0).split(d, y):
    centred, new = plain.double_center(d[np.ix_(train, train)]), d[np.ix_(test, train)]
    values, vectors = np.linalg.eigh(centred)
    kept = np.argsort(-abs(values))[: len(train) // 2]
    x = vectors[:, kept] * np.sqrt(abs(values[kept]) / (2 * centred.diagonal().mean()))
    svm = LinearSVC(C=3, dual=False).fit(x, y[train])
    placed = (centred.diagonal() - new * new) @ (x / values[kept]) / 2
    print(svm.score(placed, y[test]), (y[train][new.argmin(1)] == y[test]).mean())
"""
DISTANCES = """
from scipy.spatial.distance import pdist, squareform
frame = read("x.tsv"); d = squareform(pdist(frame.to_numpy(), "braycurtis"))
"""
NUMPY, BY_SITE = "pandas + NumPy", "d.tsv --metadata labels.tsv"
# Our command line, the peer, its script, and the sizes.
JOBS = {
    "embed": ("d.tsv -o out", NUMPY, MATRIX + EMBED, (300, 2000)),
    "project": ("model/model.npz d.tsv -o placed", NUMPY, MATRIX + PROJECT, (300, 2000)),
    "diagnose": ("d.tsv", NUMPY, MATRIX + "print(plain.diagnose(d, 1))", (300, 1200)),
    "affine": (f"{BY_SITE} -o out", NUMPY, LABELS + AFFINE, (300, 2000)),
    "groups": (BY_SITE, "scikit-bio", LABELS + GROUPS, (300, 2000)),
    "classify": (BY_SITE, "scikit-learn", LABELS + CLASSIFY, (300, 1200)),
    "cluster": (
        "d.tsv -k 4 -o out",
        NUMPY,
        MATRIX + "write('clusters.tsv', plain.run_kmeans(d * d, 4)[1])",
        (300, 2000),
    ),
}


@pytest.fixture(scope="module")
def make_directory(tmp_path_factory):
    """A directory with n objects, their distances, their labels and their model."""

    @functools.cache
    def write_inputs(n):
        directory, ids = tmp_path_factory.mktemp("commands"), make_sample_ids(n)
        matrix = make_distances("braycurtis", n, "float64")
        write_matrix(directory / "d.tsv", [matrix], ids, ids, corner="")
        write_matrix(
            directory / "x.tsv",
            [make_features("braycurtis", n)],
            ids,
            list(map("f{}".format, range(256))),
        )
        write_table(
            directory / "labels.tsv",
            {"id": ids, "site": np.array(list("abcd"))[matrix[:4].argmin(0)].tolist()},
        )
        shutil.copy(Path(__file__).with_name("plain.py"), directory)
        make_command("embed d.tsv -o model", directory)()
        return directory

    return write_inputs


def test_embed_beside_scikit_bio(compare_peers, make_directory):
    ours, peer = (
        make_command("embed d.tsv -o out", make_directory(300)),
        make_script(PCOA, make_directory(300)),
    )
    compare_peers("`gpu-pe embed`, n = 300", ours, {"scikit-bio": peer}, target=1.5)


@pytest.mark.parametrize(("name", "n"), [(name, n) for name in JOBS for n in JOBS[name][-1]])
def test_command(compare_peers, make_directory, name, n):
    line, peer, script, _ = JOBS[name]
    ours = make_command(f"{name} {line}", make_directory(n))
    compare_peers(
        f"`gpu-pe {name}`, n = {n:,}", ours, {peer: make_script(script, make_directory(n))}
    )


@pytest.mark.parametrize(
    ("n", "suffix", "save"),
    [(300, "tsv", "write('out.tsv', d)"), (2000, "npy", "np.save('out', d)")],
)
def test_distances(compare_peers, make_directory, n, suffix, save):
    compare_peers(
        f"`gpu-pe distances`, Bray-Curtis, {n:,} x 256, to `.{suffix}`",
        make_command(f"distances x.tsv --metric braycurtis -o ours.{suffix}", make_directory(n)),
        {"pandas + SciPy": make_script(READ + DISTANCES + save, make_directory(n))},
    )


def test_report(compare_peers, make_directory):
    compare_peers(
        "`gpu-pe embed --report`, n = 300",
        make_command(f"embed {BY_SITE} -o out", make_directory(300)),
        {},
    )


def test_help(compare_peers):
    compare_peers(
        "`gpu-pe --help`",
        make_command("--help"),
        {"`import numpy`": make_script("import numpy")},
        target=0.5,
    )


def test_info(compare_peers):
    compare_peers("`gpu-pe info`", make_command("info"), {})


@pytest.mark.parametrize("n", [1500, 5000, 10_000])
def test_one_call_script(compare_peers, tmp_path, n):
    """On both sides of the size at which the compiled loops are loaded."""
    np.save(tmp_path / "d.npy", make_distances("braycurtis", n, "float64"))
    shutil.copy(Path(__file__).with_name("plain.py"), tmp_path)
    load = "import numpy; d = numpy.load('d.npy')\n"
    peer = "import plain; from scipy.sparse.linalg import eigsh\n"
    peer += "eigsh(plain.double_center(d), 10, tol=1e-8)"
    compare_peers(
        f"A script that calls `embed` on a `.npy` file, n = {n:,}",
        make_script(load + "import gpu_pe; gpu_pe.embed(d)", tmp_path),
        {"centre + `eigsh`": make_script(load + peer, tmp_path)},
    )
