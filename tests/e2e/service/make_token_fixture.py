"""Makes the stored sample of a history that has tokens, which later releases must still read.

    .venv/bin/python tests/e2e/service/make_token_fixture.py

Run it once for each new format version. A sample of a released format is never made again.
"""

import json
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from clearspan.storage.history.rows import FORMAT_VERSION
from clearspan.storage.history.sqlite_history import SqliteHistory
from harness.simulated_llm import Engine, generate, looping_client
from harness.simulated_service import SimulatedHistory


def main():
    folder = Path(__file__).with_name(f"token-history-format-{FORMAT_VERSION}")
    folder.mkdir()
    clients = [looping_client(0, 20, client=f"user{n}", cached=16) for n in range(7)]
    clients.append(looping_client(0, 20, client="reports", tokens=3000))
    records = generate(random.Random(0), clients, Engine(slots=2), "chat")
    history, store = SimulatedHistory(records, period_secs=10), SqliteHistory(folder, 1 << 20)
    store.write(history.rows)
    store.close()
    tokens = {client: group["tokens"] for client, group in history.stats("client").items()}
    (folder / "tokens.json").write_text(json.dumps(tokens, indent=1) + "\n")


if __name__ == "__main__":
    main()
