"""Pushing the messages of a Kafka topic, each of which is one row as JSON."""

import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from featurestore.deployment.online.push import Pushers
from featurestore.display import Shown
from featurestore.errors import DataError, StoreError, missing_package
from featurestore.storage.backend import Backend

_MESSAGES_PER_BATCH = 1_000
# How long a batch waits to fill up, and how long the brokers have to answer at the start.
_BATCH_SECONDS, _CONNECT_SECONDS = 0.02, 10

log = logging.getLogger("featurestore")


@dataclass
class Consumed(Shown):
    """What came from a topic for the `source`: so many good `rows`, of which `new` were not already held.

    The `rejected` messages are lines of the file `rejected_in`, each with its offset and the reason.
    """

    source: str
    rejected_in: Path
    rows: int = 0
    new: int = 0
    rejected: int = 0


def consume(
    backend: Backend,
    source: str,
    brokers: str,
    topic: str,
    group: str | None,
    config: Mapping[str, Any],
    idle: float | None,
) -> Consumed:
    """Push a topic's rows until interrupted or, with `idle`, until none has come for so many seconds.

    Offsets are committed only after the rows are safe. So a message may come twice, which changes nothing.
    """
    try:
        from confluent_kafka import Consumer, KafkaException
    except ModuleNotFoundError:
        raise missing_package("Kafka", "confluent-kafka") from None
    done = Consumed(source, backend.settings.home / "rejected" / f"{source}.jsonl")
    settings = {"auto.offset.reset": "earliest", "group.id": f"featurestore-{source}", **config}
    settings |= {"bootstrap.servers": brokers, "enable.auto.commit": False, **({"group.id": group} if group else {})}
    with closing(Pushers(backend)) as pushers:
        pushers.push(source, [])  # refuses a source that is not live, before any message is taken
        try:
            with closing(Consumer(settings)) as consumer, suppress(KeyboardInterrupt):
                _follow(consumer, topic, pushers, done, math.inf if idle is None else idle)
        except KafkaException as error:
            raise StoreError(f"cannot consume topic '{topic}' from {brokers}: {error.args[0].str()}.") from None
    return done


def _follow(consumer: Any, topic: str, pushers: Pushers, done: Consumed, idle: float) -> None:
    from confluent_kafka import KafkaException

    found = consumer.list_topics(topic, timeout=_CONNECT_SECONDS).topics[topic]
    if found.error:
        raise KafkaException(found.error)
    # The time of the last message. Waiting begins once the group has given out the partitions, if there are any.
    last = math.inf if found.partitions else time.monotonic()

    def heard(*_: object) -> None:
        nonlocal last
        last = time.monotonic()

    consumer.subscribe([topic], on_assign=heard)
    while time.monotonic() - last < idle:
        polled = consumer.consume(_MESSAGES_PER_BATCH, _BATCH_SECONDS)
        for error in filter(None, (message.error() for message in polled)):
            if error.fatal():
                raise KafkaException(error)
            log.warning("Kafka: %s", error.str())
        if messages := [message for message in polled if not message.error()]:
            _push(pushers, messages, done)
            try:
                consumer.commit(asynchronous=False)
            except KafkaException as error:  # as when the group is rebalancing. Whoever is next takes them again.
                log.warning("Kafka did not take the offsets: %s", error.args[0].str())
            heard()


def _push(pushers: Pushers, messages: Sequence[Any], done: Consumed) -> None:
    """A batch that is refused is halved, until each bad message is alone."""
    try:
        pushed = pushers.push(done.source, [_row(message.value()) for message in messages])
        done.rows, done.new = done.rows + pushed.rows, done.new + pushed.new
    except DataError as error:
        if len(messages) == 1:
            _set_aside(messages[0], str(error).replace("row 0: ", "", 1), done)
        else:
            _push(pushers, messages[: len(messages) // 2], done)
            _push(pushers, messages[len(messages) // 2 :], done)


def _row(content: bytes | None) -> Any:
    try:
        return from_json(content or b"")
    except ValueError as error:
        raise DataError(f"the message is not JSON: {error}.") from None


def _set_aside(message: Any, reason: str, done: Consumed) -> None:
    place = {"topic": message.topic(), "partition": message.partition(), "offset": message.offset()}
    line = place | {"reason": reason, "message": (message.value() or b"").decode(errors="replace")}
    try:
        done.rejected_in.parent.mkdir(exist_ok=True)
        with done.rejected_in.open("ab") as file:
            file.write(to_json(line) + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise StoreError(f"cannot set a message aside in {done.rejected_in}: {error.strerror}.") from None
    done.rejected += 1
    log.warning("Set aside message %d of partition %d: %s", place["offset"], place["partition"], reason)
