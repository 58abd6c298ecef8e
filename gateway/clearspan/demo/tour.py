"""Runs the scenarios, and then shows one diagnosis and what to try next."""

import asyncio
from dataclasses import dataclass
from http.client import HTTPException

import grpc
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from ..render.terminal.why import render_why
from ..server.addresses import console_link
from ..server.gateway import Gateway
from ..server.lifecycle import Ports
from ..tasks import Tasks
from ..text import printable
from ..wording import SHORT_ID_CHARS, short_id
from . import scenarios
from .client import HOST, DemoClient
from .deploys import RankerDeploys
from .suggestions import suggestions
from .traffic import start_traffic

WIDTH = 80
_TEXT_CHARS = WIDTH - len("  gRPC  ") - len("  ") - SHORT_ID_CHARS
_SCENARIO_ERRORS = (scenarios.ScenarioError, LookupError, OSError, HTTPException, grpc.RpcError)


@dataclass
class Tour:
    """Runs beside the demo's server, on its event loop, and counts the scenarios that fail."""

    console: Console
    once: bool
    healthy_secs: float  # The bad deploy waits until the traffic has run for this long.
    finished: bool = False
    failures: int = 0

    async def run(self, gateway: Gateway, ports: Ports) -> bool:
        """Give the tour. With `once`, stop the server then; otherwise go on until cancelled."""
        listening = ", ".join(
            f"{name} {ports[name.lower()]}" for name in ("HTTP", "gRPC", "metrics")
        )
        self.console.print(f"Serving on {HOST}: {listening}.")
        self.console.print("Each line below is a real request. On the right is its ID.")
        deploys = RankerDeploys(gateway, self.healthy_secs)
        client = DemoClient(ports["http"], ports["grpc"], gateway.debug_token, deploys)
        background = Tasks()
        try:
            if not self.once:
                start_traffic(client, background)
            await self._give_tour(client, gateway, ports)
            self.finished = True
            if not self.once:
                self._invite(console_link(HOST, ports["ui"], gateway.debug_token))
                background.spawn(deploys.repeat())
                await asyncio.Event().wait()
        finally:
            await background.cancel()
            await client.close()
        return True

    async def _give_tour(self, client: DemoClient, gateway: Gateway, ports: Ports) -> None:
        ids = await self._run_scenarios(client)
        if failed_id := ids.get(scenarios.empty_tensor):
            await self._diagnose(client, failed_id)
        if self.failures:
            log = gateway.settings.log_file
            self.console.print(f"\n{self.failures} of the steps failed. The server's log is {log}.")
        else:
            self._suggest(gateway, ports, ids)

    async def _run_scenarios(self, client: DemoClient) -> dict[scenarios.Scenario, str]:
        ids = {}
        for title, chapter in scenarios.CHAPTERS.items():
            self._heading(title)
            if scenarios.bad_deploy in chapter and self.healthy_secs:
                remark = f"  Version 1 serves for {self.healthy_secs:g} s first, as a baseline."
                self.console.print(Text(remark, "dim"))
            for scenario in chapter:
                try:
                    text, result = await scenario(client)
                except _SCENARIO_ERRORS as error:
                    self._report(scenario, error)
                    continue
                ids[scenario] = short_id(result.span_id)
                protocol = (result.protocol, "yellow" if result.errors else "green")
                description = f"  {printable(text):{_TEXT_CHARS}}  "
                self.console.print(
                    Text.assemble("  ", protocol, description, (ids[scenario], "cyan"))
                )
        return ids

    def _report(self, scenario: scenarios.Scenario, error: Exception) -> None:
        self.failures += 1
        reason = str(error) if isinstance(error, scenarios.ScenarioError) else repr(error)
        name = scenario.__name__.replace("_", " ")
        line = Text.assemble(("FAILED", "bold red"), f" {name}: {printable(reason)}")
        self.console.print(Padding(line, (0, 0, 0, 2), expand=False))

    async def _diagnose(self, client: DemoClient, id: str) -> None:
        self._heading(f"Any of them can be explained. This is `clearspan why {id}`:")
        self.console.print()
        self.console.print(render_why(await client.debug(f"traces/{id}")))

    def _suggest(self, gateway: Gateway, ports: Ports, ids: dict[scenarios.Scenario, str]) -> None:
        self._heading("The traces are kept. Try:" if self.once else "Try, in another terminal:")
        http_port = None if self.once else ports["http"]
        for line in suggestions(ids, http_port, gateway.settings.state_dir, self.console.width):
            self.console.print(line, soft_wrap=True)  # A wrapped command could not be copied.

    def _invite(self, link: str) -> None:
        self.console.print("\nStill serving, with light traffic. Press Ctrl-C to stop.")
        self._heading("Two services are slow. Open the console, and find out why:")
        # A wrapped link could not be opened.
        self.console.print(Text.assemble("\n  ", (link, "bold cyan"), "\n"), soft_wrap=True)

    def _heading(self, title: str) -> None:
        self.console.print(Text(f"\n{title}", "bold"))
