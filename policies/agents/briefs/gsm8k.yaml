name: Word problems
description: Solve a school word problem that takes a few steps of arithmetic. The answer is one number.
examples:
  - question: A baker fills 7 trays with 12 rolls each, and sells 59 rolls. How many are left?
    answer: "25"
    steps:
      - thought: First the rolls that were baked.
        tool: calculator
        arguments: {expression: 7*12}
        result: "84"
      - thought: Now take away those that were sold.
        tool: calculator
        arguments: {expression: 84-59}
        planned: 'calculator {"expression": "#E1-59"}'
        result: "25"
    reasoning: There were 7*12 = 84 rolls, and 84-59 = 25 are left.
    review: Both steps follow the problem, and the last gave 25.
  - question: Four friends share a bill of 54 dollars and a tip of 6 dollars equally. How many dollars does each pay?
    answer: "15"
    steps:
      - thought: The bill and the tip are shared by four.
        tool: calculator
        arguments: {expression: (54+6)/4}
        result: "15"
    reasoning: Together they pay 54+6 = 60 dollars, so each pays 60/4 = 15.
    review: The tip was counted, and the sum was divided by four.
