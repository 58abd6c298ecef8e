"""Lets a front-end process serve the routes other than inference, by asking the scheduler.

The front end still checks the key, reads the body and decompresses it. These routes are not
frequent, so their requests and answers are simply pickled.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from typing import Any

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.tensors import Tensor

from ...frontends.http.asgi import Application
from ...tasks import report_exception, start_task
from ...tracing.recorder import internal_error
from .link import ProcessLink
from .messages import Question, QuestionAnswered, WithdrawQuestion

# This takes the arguments of `QuestionAsker._ask`, and may raise Fault.
Answerer = Callable[..., Awaitable[Any]]


class QuestionAsker:
    """Forwards a front end's management requests to the scheduler, and awaits the answers."""

    def __init__(self, link: ProcessLink) -> None:
        self._link = link
        self._ids = count()
        self._open: dict[int, asyncio.Future[Any]] = {}
        link.handlers[QuestionAnswered] = self._on_answer

    async def application(self, scope: Any, receive: Any, send: Any) -> None:
        """Stand in for the HTTP port's ASGI application."""
        for message in await self._ask("http", scope, (await receive())["body"]):
            await send(message)

    async def answer_method(self, name: str, request: Any) -> bytes:
        """Stand in for gRPC's management methods."""
        response: bytes = await self._ask("grpc", name, request)
        return response

    async def _ask(self, port: str, *arguments: Any) -> Any:
        id = next(self._ids)
        answered = self._open[id] = asyncio.get_running_loop().create_future()
        self._link.send(Question(id, port, _pickled(self._link, arguments)))
        try:
            answer = await answered
        except asyncio.CancelledError:
            self._link.send(WithdrawQuestion(id))
            raise
        finally:
            del self._open[id]
        if isinstance(answer, Finding):
            raise Fault(answer)
        return answer

    def _on_answer(self, message: QuestionAnswered) -> None:
        if (answered := self._open.get(message.id)) and not answered.done():
            answered.set_result(pickle.loads(message.pickled.data))


class QuestionServer:
    """Runs in the scheduler, and answers the requests that a front end's `QuestionAsker` forwards.

    `answerers` maps a port's name, such as "grpc", to the function that handles its requests.
    """

    def __init__(self, link: ProcessLink, answerers: Mapping[str, Answerer]) -> None:
        self._link = link
        self._answerers = answerers
        self._tasks: dict[int, asyncio.Task[None]] = {}
        link.handlers |= {Question: self._on_question, WithdrawQuestion: self._on_withdrawal}

    def _on_question(self, question: Question) -> None:
        task = self._tasks[question.id] = start_task(self._answer(question))
        task.add_done_callback(lambda _: self._tasks.pop(question.id))

    def _on_withdrawal(self, message: WithdrawQuestion) -> None:
        if task := self._tasks.get(message.id):
            task.cancel()

    async def _answer(self, question: Question) -> None:
        try:
            answer = await self._answerers[question.port](*pickle.loads(question.pickled.data))
        except Fault as fault:
            answer = fault.finding
        except Exception as error:
            answer = internal_error(error)
            if question.port == "grpc":  # An HTTP front end reports the Fault itself.
                report_exception(error)
        self._link.send(QuestionAnswered(question.id, _pickled(self._link, answer)))


async def run_application(application: Application, scope: Any, body: bytes) -> list[Any]:
    """Give an ASGI application one request, and return the messages that it sends."""
    sent: list[Any] = []

    async def receive() -> Any:
        return {"type": "http.request", "body": body}

    async def send(message: Any) -> None:
        sent.append(message)

    await application(scope, receive, send)
    return sent


def _pickled(link: ProcessLink, value: Any) -> Tensor:
    """Pickle a value as a tensor, so that a large one goes through shared memory."""
    data = pickle.dumps(value)
    return link.outbound([Tensor("", "UINT8", (len(data),), data)])[0]
