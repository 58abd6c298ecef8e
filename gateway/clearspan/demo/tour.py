"""Goes through the stops, then shows one diagnosis and what to try next."""

from dataclasses import dataclass
from http.client import HTTPException

import grpc
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from ..frontends.gateway import Gateway
from ..render.terminal.why import render_why
from ..server.lifecycle import Ports
from ..text import printable
from . import scenarios
from .client import HOST, Client
from .suggestions import suggestions

WIDTH = 80
_ID_CHARS = 8
_TEXT_CHARS = WIDTH - len("  gRPC  ") - len("  ") - _ID_CHARS
_MISHAPS = (scenarios.Surprise, LookupError, OSError, HTTPException, grpc.RpcError)


@dataclass
class Tour:
    console: Console
    once: bool
    finished: bool = False
    surprises: int = 0

    async def run(self, gateway: Gateway, ports: Ports) -> bool:
        """A companion of the server: returns whether it should stop."""
        listening = ", ".join(
            f"{name} {ports[name.lower()]}" for name in ("HTTP", "gRPC", "metrics")
        )
        self.console.print(f"Serving on {HOST}: {listening}.")
        self.console.print("Each line below is a real request. On the right is its ID.")
        client = Client(ports["http"], ports["grpc"], gateway.debug_token)
        try:
            ids = await self._visit_all(client)
            if failed_id := ids.get(scenarios.empty_tensor):
                await self._diagnose(client, failed_id)
        finally:
            await client.close()
        if self.surprises:
            log = gateway.settings.log_file
            self.console.print(
                f"\n{self.surprises} of the steps failed. The server's log is {log}."
            )
        else:
            self._suggest(gateway, ports, ids)
        self.finished = True
        return self.once

    async def _visit_all(self, client: Client) -> dict[scenarios.Stop, str]:
        ids = {}
        for title, chapter in scenarios.CHAPTERS.items():
            self._heading(title)
            for stop in chapter:
                try:
                    text, answer = await stop(client)
                except _MISHAPS as error:
                    self._report(stop, error)
                    continue
                ids[stop] = answer.span_id[:_ID_CHARS]
                protocol = (answer.protocol, "yellow" if answer.errors else "green")
                told = f"  {printable(text):{_TEXT_CHARS}}  "
                self.console.print(Text.assemble("  ", protocol, told, (ids[stop], "cyan")))
        return ids

    def _report(self, stop: scenarios.Stop, error: Exception) -> None:
        self.surprises += 1
        reason = str(error) if isinstance(error, scenarios.Surprise) else repr(error)
        name = stop.__name__.replace("_", " ")
        line = Text.assemble(("FAILED", "bold red"), f" {name}: {printable(reason)}")
        self.console.print(Padding(line, (0, 0, 0, 2), expand=False))

    async def _diagnose(self, client: Client, id: str) -> None:
        self._heading(f"Any of them can be explained. This is `clearspan why {id}`:")
        self.console.print()
        self.console.print(render_why(await client.debug(f"traces/{id}")))

    def _suggest(self, gateway: Gateway, ports: Ports, ids: dict[scenarios.Stop, str]) -> None:
        self._heading("The traces are kept. Try:" if self.once else "Try, in another terminal:")
        http_port = None if self.once else ports["http"]
        for line in suggestions(ids, http_port, gateway.settings.state_dir, self.console.width):
            self.console.print(line, soft_wrap=True)  # a command must survive being copied
        if not self.once:
            self.console.print("\nStill serving. Press Ctrl-C to stop.")

    def _heading(self, title: str) -> None:
        self.console.print(Text(f"\n{title}", "bold"))
