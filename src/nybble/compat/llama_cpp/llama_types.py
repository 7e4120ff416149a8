"""The names that scripts use to annotate and build requests and results.

Each is a plain dict here, so `ChatCompletionRequestUserMessage(role="user", content="Hi")` makes
the same value as llama-cpp-python's TypedDict does. Type checkers learn no keys from them.
"""

from typing import Any, Literal

_Object = dict[str, Any]

JsonType = int | str | bool | list[Any] | _Object | None
ChatCompletionMessageToolCalls = list[_Object]
ChatCompletionRequestFunctionCall = Literal["none", "auto"] | _Object
ChatCompletionToolChoiceOption = Literal["none", "auto", "required"] | _Object

ChatCompletion = _Object
ChatCompletionChoice = _Object
ChatCompletionChunk = _Object
ChatCompletionChunkChoice = _Object
ChatCompletionChunkDelta = _Object
ChatCompletionChunkDeltaEmpty = _Object
ChatCompletionFunction = _Object
ChatCompletionFunctionCall = _Object
ChatCompletionFunctionCallOption = _Object
ChatCompletionFunctionParameters = _Object
ChatCompletionFunctions = _Object
ChatCompletionLogprobToken = _Object
ChatCompletionLogprobs = _Object
ChatCompletionMessage = _Object
ChatCompletionMessageToolCall = _Object
ChatCompletionMessageToolCallChunk = _Object
ChatCompletionMessageToolCallChunkFunction = _Object
ChatCompletionMessageToolCallFunction = _Object
ChatCompletionNamedToolChoice = _Object
ChatCompletionNamedToolChoiceFunction = _Object
ChatCompletionRequestAssistantMessage = _Object
ChatCompletionRequestAssistantMessageFunctionCall = _Object
ChatCompletionRequestFunctionCallOption = _Object
ChatCompletionRequestFunctionMessage = _Object
ChatCompletionRequestMessage = _Object
ChatCompletionRequestMessageContentPart = _Object
ChatCompletionRequestMessageContentPartImage = _Object
ChatCompletionRequestMessageContentPartImageImageUrl = _Object
ChatCompletionRequestMessageContentPartText = _Object
ChatCompletionRequestResponseFormat = _Object
ChatCompletionRequestSystemMessage = _Object
ChatCompletionRequestToolMessage = _Object
ChatCompletionRequestUserMessage = _Object
ChatCompletionResponseChoice = _Object
ChatCompletionResponseFunction = _Object
ChatCompletionResponseFunctionCall = _Object
ChatCompletionResponseMessage = _Object
ChatCompletionStreamResponse = _Object
ChatCompletionStreamResponseChoice = _Object
ChatCompletionStreamResponseDelta = _Object
ChatCompletionStreamResponseDeltaEmpty = _Object
ChatCompletionStreamResponseDeltaFunctionCall = _Object
ChatCompletionTool = _Object
ChatCompletionToolFunction = _Object
ChatCompletionTopLogprobToken = _Object
Completion = _Object
CompletionChoice = _Object
CompletionChunk = _Object
CompletionLogprobs = _Object
CompletionUsage = _Object
CreateChatCompletionResponse = _Object
CreateChatCompletionStreamResponse = _Object
CreateCompletionResponse = _Object
CreateCompletionStreamResponse = _Object
CreateEmbeddingResponse = _Object
Embedding = _Object
EmbeddingData = _Object
EmbeddingUsage = _Object
