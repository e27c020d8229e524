name: Multi-hop questions
description: Answer a factual question by finding Wikipedia pages and joining what they say. An answer is a few words.
examples:
  - question: In which city was the author of the novel Kidnapped born?
    answer: Edinburgh
    steps:
      - thought: I need the author of the novel.
        tool: search
        arguments: {query: author of the novel Kidnapped}
        result: |-
          [Kidnapped (novel)] Kidnapped is an adventure novel of 1886 by Robert Louis Stevenson.
          [Catriona] Catriona is the sequel to Kidnapped.
      - thought: The author is Robert Louis Stevenson. I need his page.
        tool: retrieve
        arguments: {title: Robert Louis Stevenson}
        planned: 'search {"query": "author born #E1"}'
        result: "[Robert Louis Stevenson] Robert Louis Stevenson was a Scottish writer, born in Edinburgh in 1850."
    reasoning: Robert Louis Stevenson wrote Kidnapped, and he was born in Edinburgh.
    review: The question asks for a city, and his page gives Edinburgh.
  - question: In what year did the bridge that joins Copenhagen to Malmö open?
    answer: "2000"
    steps:
      - thought: I need the bridge between these cities.
        tool: search
        arguments: {query: bridge that joins Copenhagen to Malmö}
        result: |-
          [Malmö] Malmö is a Swedish city, joined to Copenhagen by the Øresund Bridge.
          [Øresund Bridge] The Øresund Bridge carries a road and a railway. It opened in 2000.
    reasoning: The Øresund Bridge joins them, and it opened in 2000.
    review: The question asks for a year, and the bridge's page gives 2000.
