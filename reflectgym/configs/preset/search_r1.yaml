env:
  hits: 3
  max_steps: 5  # four searches, and a last turn to answer
  strict_turns: true
  metric: em
  search_only: true
  reflection: "off"
  context: compact
  result_tokens: 500
  result_chars: 100000  # so that no passage is summarised before the cut
  # Only env=qa has these.
  question_mark: true
  train_sets: [nq, hotpotqa]
  test_sets: [nq, triviaqa, popqa, hotpotqa, 2wikimultihopqa, musique, bamboogle]
rewards:
  answer:
    weight: 1
    function: reflectgym.envs.qa:official_score
  format:
    weight: 0
  tool_match:
    weight: 0
  parameters:
    weight: 0
  reflection:
    weight: 0
policy:
  max_action_tokens: 500
  max_tokens: 4096
warmup:
  episodes: 0
correction:
  episodes: 0
eval:
  limit: null
