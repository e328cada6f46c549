"""The shapes in which the ownership ledger has run, for its tests and its soak."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tests.lab import home
from tests.lab.cluster.client import Pair
from tests.lab.cluster.processes import GUARD, Cluster, Worker
from tests.lab.faults.local_copies import HICACHE, RETRACTING, Faults, Server
from tests.lab.faults.slips import Slip
from tests.lab.install import extra_weights

ROOMY = "--max-total-tokens 2048 --max-running-requests 8"
OF_THE_POOL = (Slip.ALIAS, Slip.DOUBLE_FREE, Slip.STALE_ROW)
EVERYWHERE = (Slip.DANGLING, *OF_THE_POOL, Slip.WRONG_MATCH)
_PAGED = "--page-size 16 --chunked-prefill-size 64"
_INTERPRETED = "--attention-backend triton --skip-server-warmup --speculative-algorithm"
_CHAIN = "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3"


@dataclass(frozen=True)
class Shape:
    flags: str = ""
    slips: Sequence[Slip] = EVERYWHERE
    release: str = "1.0.1"
    model: str = "llama"
    shims: str = ""
    env: dict[str, str] = field(default_factory=dict)
    overlap: bool = True
    decode: str | None = None  # decode's own flags, if it is a pair. Decode then has the slips.

    @property
    def is_slow(self) -> bool:
        """Speculation needs Triton's attention, which is interpreted here."""
        return _INTERPRETED in self.flags

    def start(
        self, cluster: Cluster, folder: Path, slips: dict[str, str], launcher: Sequence[str] = GUARD
    ) -> tuple[Server, Worker]:
        """The server, and the worker in it that has the slips."""
        flags, env = f"{ROOMY} {self.flags}", Faults(folder).env(self.shims, **self.env)
        for name, build in {
            "draft": lambda at: extra_weights.draft(at, [[1, 2]]),
            "mtp": extra_weights.sparse_with_mtp,
        }.items():
            if f"{{{name}}}" in flags:
                flags = flags.replace(
                    f"{{{name}}}", str(folder / name if (folder / name).exists() else build(folder / name))
                )
        env |= {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if "--tp-size" in flags else {}
        env |= {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "storage")}
        if self.model != "llama":  # importing every other model's code takes seconds
            names = (file.stem for file in (home.release_folder(self.release) / "sglang/srt/models").glob("*.py"))
            env["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(n for n in names if n not in _MODULES)
        options = {"model": self.model, "overlap": self.overlap, "launcher": launcher, "release": self.release}
        if self.decode is None:
            return (worker := cluster.worker("ordinary", flags, env=env | slips, **options)), worker
        decode = cluster.worker("decode", f"{flags} {self.decode}", env=env | slips, **options)
        return Pair(cluster.worker("prefill", flags, env=env, **options), decode), decode


_MODULES = ("deepseek_v2", "deepseek_nextn", "mellum", "lfm2")
_DECODE_CACHE = "--disaggregation-decode-enable-radix-cache"
_WINDOW = f"{_PAGED} --swa-full-tokens-ratio 1"
_MAMBA = {"model": "mamba", "shims": "operators", "env": {"SGLANG_MAMBA_CONV_DTYPE": "float32"}, "overlap": False}
SHAPES = {
    "mixed chunks and retraction": Shape(
        "--page-size 16 --chunked-prefill-size 80 --enable-mixed-chunk",
        # The long request is the one that is retracted, so it holds no pages when a new prompt gets its own.
        [slip for slip in EVERYWHERE if slip is not Slip.ALIAS],
        env=RETRACTING,
    ),
    "no overlap, 0.5.19": Shape(release="0.5.19", overlap=False),
    "no prefix cache, 0.5.21": Shape(f"{_PAGED} --disable-radix-cache", OF_THE_POOL, "0.5.21"),
    "tensor parallel": Shape("--tp-size 2"),
    "sliding window": Shape(
        _WINDOW, [Slip.WRONG_WINDOW, Slip.WRONG_MATCH], model="sliding_window", shims="sliding_window"
    ),
    "mamba": Shape("--max-mamba-cache-size 64", [Slip.WRONG_STATE, Slip.ALIAS], **_MAMBA),  # type: ignore[arg-type]
    "HiCache with storage": Shape(f"{HICACHE} --hicache-storage-backend file", [Slip.WRONG_HOST_PAGE, *EVERYWHERE]),
    "MLA pair, 0.5.19": Shape(_PAGED, OF_THE_POOL, "0.5.19", "mla", "mla", RETRACTING, decode=""),
    "pair with decode's cache": Shape(_PAGED, [Slip.DANGLING, *OF_THE_POOL], decode=_DECODE_CACHE),
    "NGRAM": Shape(f"{_INTERPRETED} NGRAM --speculative-num-draft-tokens 4", [Slip.STALE_ROW], shims="ngram"),
    "EAGLE": Shape(
        f"{_INTERPRETED} EAGLE {_CHAIN} --speculative-draft-model-path {{draft}}", [Slip.STALE_ROW], shims="ngram eagle"
    ),
    "DSA, DP attention, MTP and HiCache": Shape(
        f"--model-path {{mtp}} {_INTERPRETED} EAGLE {_CHAIN} {HICACHE} --page-size 64 --tp-size 2 --attn-dp-size 2",
        [Slip.WRONG_MATCH],
        model="mla",
        shims="mla sparse ngram eagle dp_attention",
    ),
}
