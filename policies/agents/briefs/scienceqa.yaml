name: School science questions
description: >-
  Answer a multiple-choice school question on natural science, social science or language. Lectures explain the topics.
  Some questions come with a picture, for which a caption stands.
examples:
  - question: |-
      Which change is a chemical change?
      Options: (A) ice melting (B) iron rusting (C) paper tearing
    answer: B
    steps:
      - thought: I need to know what makes a change chemical.
        tool: search
        arguments: {query: chemical change}
        result: "[Kinds of change] A chemical change makes a new substance. In a physical change the substance stays the same."
    reasoning: Rust is a new substance, while melted ice and torn paper are not.
    review: The lecture says that a chemical change makes a new substance, and rusting does.
  - question: |-
      Which group does this animal belong to?
      Caption: A green frog on a leaf in a pond.
      Options: (A) amphibians (B) reptiles
    answer: A
    steps:
      - thought: I need to see which animal it is.
        tool: image_to_text
        arguments: {}
        result: A green frog on a leaf in a pond.
    reasoning: The animal is a frog, and frogs are amphibians.
    review: The picture shows a frog, which is an amphibian.
