"""Agent frameworks complete a tool call: the model asks for it, and answers from its result."""

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from .support import WEATHER_QUESTION, greedy


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("NO_PROXY", "*")
    return f"http://{server.address['http']}/v1"


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Get the weather in a city."""
        weather.cities.append(city)
        return f"It is sunny in {city}. Is it sunny?"

    weather.cities = []
    return weather


@pytest.mark.parametrize("streaming", [False, True])
def test_a_langchain_agent(url, weather, streaming):
    model = ChatOpenAI(
        model="llm",
        base_url=url,
        api_key="unused",
        streaming=streaming,
        max_retries=0,
        **greedy(40),
    )
    messages = create_agent(model, [weather]).invoke({"messages": WEATHER_QUESTION})["messages"]

    assert weather.cities == ["Paris"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
    assert "sunny" in messages[-1].content


def test_a_pydantic_ai_agent(url, weather):
    model = OpenAIChatModel("llm", provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, tools=[weather], model_settings=greedy(40))
    result = agent.run_sync(WEATHER_QUESTION[0]["content"])

    assert weather.cities == ["Paris"]
    assert "sunny" in result.output
