"""The yardstick: aiogram and openai used plainly, with nothing stored and no tools.

python relay.py TELEGRAM_URL TOKEN MODEL_URL KEY
"""

import sys

import aiogram
import openai
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer


def serve(telegram_url, token, model_url, key):
    model, dispatcher = openai.AsyncOpenAI(base_url=model_url, api_key=key), aiogram.Dispatcher()

    @dispatcher.message()
    async def answer(message):
        asked = [{"role": "user", "content": message.text}]
        stream = await model.chat.completions.create(model="fake", messages=asked, stream=True)
        pieces = [choice.delta.content or "" async for chunk in stream for choice in chunk.choices]
        await message.answer("".join(pieces))

    session = AiohttpSession(api=TelegramAPIServer.from_base(telegram_url))
    dispatcher.run_polling(aiogram.Bot(token, session))


if __name__ == "__main__":
    serve(*sys.argv[1:])
