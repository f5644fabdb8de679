from foveal.protocols.chat_completions.chat import Chat as Chat
