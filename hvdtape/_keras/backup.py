"""Stands in for `BackupAndRestore` on every rank: one rank keeps the files, for the whole job."""

import contextlib
import signal
from types import FrameType

import keras
import numpy as np
import tensorflow as tf

from hvdtape import _compat, _fork
from hvdtape._codecs.state import load_parts, named_parts
from hvdtape._collectives.tensors import broadcast_bytes
from hvdtape._keras import callback_memory as memory
from hvdtape._keras.arrays import pack, unpack
from hvdtape._keras.backup_files import BackupFiles
from hvdtape._keras.logs import to_json
from hvdtape._keras.state import optimizers_of
from hvdtape._keras.trainer import Trainer
from hvdtape._log import logger
from hvdtape._runtime.calls import Call
from hvdtape._training.settle import settle_residuals
from hvdtape._types import Json, Nest, Variable
from hvdtape._variables import assign_locally, label, local_copies


class Backup(keras.callbacks.Callback):
    """It is also a joint decision before each execution: whether to save, and to meet a SIGTERM."""

    def __init__(
        self,
        trainer: Trainer,
        stock: keras.callbacks.BackupAndRestore | None,
        keeper: int,
        save_freq: int | str,
        first_epoch: int,
        restores: bool,
        callbacks: memory.Callbacks,
    ) -> None:
        """`stock` is the user's callback, on the rank `keeper` alone."""
        super().__init__()
        self._trainer = trainer
        self._stock = stock
        self._files = BackupFiles(str(stock.backup_dir)) if stock else None
        self._keeper = keeper
        self._save_freq = save_freq
        self._first_epoch = first_epoch
        self._restores = restores
        self._callbacks = callbacks
        self._epoch = self._steps_since_saving = 0
        self._terminated = False
        self._unbuilt: list[keras.Optimizer] = []
        self._extra: dict[str, np.ndarray] = {}
        self._extra_format: int | None = None

    def handling_sigterm(self) -> contextlib.AbstractContextManager[None]:
        return _fork.handling(signal.SIGTERM, self._on_sigterm)

    def write_alone(self, folder: str, epoch: int, batch: int) -> str:
        """For when the other ranks are gone, and with them their seeds and local variables."""
        self._write(BackupFiles(folder), epoch, batch, self._extra_arrays(batch), logs={})
        return folder

    def on_train_begin(self, logs: Nest = None) -> None:
        trainer = self._trainer
        found = self._files.read() if self._files and self._restores else None
        own = found and {**found[0], "batch": self._batches_to_skip(*found)}
        metadata = trainer.exchange("restore", own)[self._keeper]
        if not metadata:
            return
        optimizer = self.model.optimizer
        if self.model.built and optimizer is not None and not optimizer.built:
            # On every rank, because a strategy's workers create each variable together.
            with self.model.distribute_strategy.scope():
                optimizer.build(self.model.trainable_variables)
        self._load_weights()
        extra = found[1] if found else b""
        if trainer.state.hosts:
            extra = broadcast_bytes(trainer.state.hosts, extra, self._keeper, "restore")
        self._extra = unpack(extra) if extra else {}
        self._extra_format = metadata.get("hvdtape_format")
        memory.recall(self._callbacks, metadata.get("callbacks", {}))
        memory.recall_best_weights(self._callbacks, self._extra)
        _compat.replace(self.model, "Model._initial_epoch", metadata["epoch"])
        current = trainer.current_pass(training=True)
        current.executions_to_skip = metadata["batch"] // self.model.steps_per_execution
        current.logs = metadata.get("logs", {})
        if metadata["epoch"] < self.params["epochs"]:
            trainer.skip_epochs(metadata["epoch"] - self._first_epoch)

    def _division(self) -> dict[str, int | None]:
        """What decides which samples an epoch's first batches hold."""
        processes = self._trainer.state.processes
        return {"ranks": processes.size if processes else 1, "steps": self.params.get("steps")}

    def _batches_to_skip(self, metadata: Json, extra: bytes) -> int:
        """None are skipped if the data is now divided in another way."""
        batch, now = metadata.get("batch", 0), self._division()
        if not batch:
            return 0
        if "ranks" not in metadata:  # Format 1 shows the ranks only if they had state of their own.
            ranks = {name.partition(".")[0] for name in unpack(extra) if name.startswith("rank")}
            if not ranks:
                logger.warning(
                    "The backup does not say how many ranks wrote it. Epoch %d goes on at batch "
                    "%d, which sees each sample once only if their number is the same.",
                    metadata["epoch"] + 1,
                    batch,
                )
                return int(batch)
            metadata = {**now, **metadata, "ranks": len(ranks)}
        if (then := {key: metadata[key] for key in now}) == now:
            return int(batch)
        logger.warning(
            "The backup was written with %s, and this job has %s. So epoch %d starts again, from "
            "the backup's weights.",
            *(f"{found['ranks']} ranks and {found['steps']} steps" for found in (then, now)),
            metadata["epoch"] + 1,
        )
        return 0

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self._epoch = epoch

    def propose(self, position: int) -> bool:
        return self._terminated

    def decide(self, proposals: list[bool], leader: int | None, position: int) -> None:
        self._finish_restoring(is_in_epoch=position > 0)
        due = self._save_freq != "epoch" and self._steps_since_saving >= int(self._save_freq)
        if due or any(proposals):
            self._trainer.state.average_moving_statistics()
            self._trainer.state.settle_windows()
            self._save(self._epoch, position * self.model.steps_per_execution)
        self._exit_if_terminated(proposals)
        self._steps_since_saving += self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        terminated = self._trainer.exchange("backup", self._terminated)
        if self._save_freq == "epoch" or any(terminated):
            self._save(epoch + 1, 0)
        self._exit_if_terminated(terminated)

    def on_train_end(self, logs: Nest = None) -> None:
        if self._files and self._stock and self._stock.delete_checkpoint:
            self._files.delete()

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._terminated = True

    def _exit_if_terminated(self, terminated: list[bool]) -> None:
        if any(terminated):
            # A launcher kills every rank once one has left, so all wait for the files.
            self._trainer.exchange("backup written", None)
            if self._stock:
                logger.warning(
                    "Rank %d got SIGTERM. All ranks have stopped, and %s holds a backup. Start "
                    "the job again to carry on from it.",
                    terminated.index(True),
                    self._stock.backup_dir,
                )
            raise SystemExit(128 + signal.SIGTERM)

    def _extra_variables(self, file_format: int | None = None) -> dict[str, Variable]:
        state, rank, slots = self._trainer.state, self._trainer.rank, None
        if file_format == 1:  # It numbers the slots whose names start like a local variable's.
            prefixes = tuple(label(v).replace("/", "_") + "_" for v in state.local_variables())
            slots = [v for v in state.optimizer_variables() if v.name.startswith(prefixes)]
        own = {f"rank{rank}.{i}": variable for i, variable in enumerate(state.per_rank(slots))}
        return own | {f"window.{i}": v for i, v in enumerate(state.window_variables())}

    def _metric_variables(self) -> dict[str, Variable]:
        """Without them, callbacks would judge a resumed epoch by its last batches alone."""
        if self.model.distribute_strategy.num_replicas_in_sync > 1:
            return {}
        variables = self.model.metrics_variables
        return {f"rank{self._trainer.rank}.metric.{i}": v for i, v in enumerate(variables)}

    def _load_weights(self) -> None:
        self._unbuilt = [o for o in optimizers_of(self.model) if not o.built]
        if self._stock:
            self._stock.set_model(self.model)
            self._stock.on_train_begin()

    def _finish_restoring(self, is_in_epoch: bool) -> None:
        """Restores the variables that exist only once the first step has been traced."""
        if any(optimizer.built for optimizer in self._unbuilt):
            self._load_weights()
            self._trainer.state.broadcast(training=True)
        self._unbuilt = []
        variables = self._extra_variables(self._extra_format) if self._extra else {}
        variables |= self._metric_variables() if self._extra and is_in_epoch else {}
        for name, variable in variables.items():
            if name in self._extra:
                assign_locally(variable, tf.cast(self._extra[name], variable.dtype))
        load_parts(self.model.weights, self._extra)
        self._extra = {}

    def _save(self, epoch: int, batch: int) -> None:
        self._steps_since_saving = 0
        hosts = self._trainer.state.hosts
        settle_residuals(hosts, self.model.weights)
        extra = self._extra_arrays(batch, "" if self._files else "rank")
        if hosts:
            for message in hosts.exchange(Call("backup"), pack({} if self._files else extra)):
                extra |= unpack(message)
        if self._files:
            logs = self._trainer.current_pass(training=True).logs
            self._write(self._files, epoch, batch, extra, logs)

    def _extra_arrays(self, batch: int, prefix: str = "") -> dict[str, np.ndarray]:
        variables = self._extra_variables() | (self._metric_variables() if batch else {})
        variables |= named_parts(self.model.weights)
        chosen = {name: v for name, v in variables.items() if name.startswith(prefix)}
        return {name: local_copies(variable)[0].numpy() for name, variable in chosen.items()}

    def _write(
        self, files: BackupFiles, epoch: int, batch: int, extra: dict[str, np.ndarray], logs: Nest
    ) -> None:
        metadata = {"epoch": epoch, "batch": batch, "logs": to_json(logs), **self._division()}
        metadata["callbacks"] = memory.remember(self._callbacks)
        files.write(self.model, metadata, extra | memory.best_weights(self._callbacks))
