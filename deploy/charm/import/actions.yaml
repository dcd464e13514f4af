doctor:
  description: Check every import afresh from this unit. Fails if it finds a problem.
  params:
    target: {type: string, description: "An imported HOST:PORT to follow all the way."}
  additionalProperties: false
