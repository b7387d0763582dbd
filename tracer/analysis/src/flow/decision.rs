//! One route decision, as the kernel made it.

use podpath_model::{NetnsId, RouteAction, RouteKey, RouteStep};

#[derive(Clone, Debug)]
pub struct Decision {
    pub netns: Option<NetnsId>,
    pub key: RouteKey,
    /// Never empty.
    pub actions: Vec<RouteAction>,
    is_over: bool,
}

impl Decision {
    pub fn begin(step: &RouteStep) -> Self {
        Self { netns: step.netns, key: step.key, actions: vec![step.action], is_over: false }
    }

    /// Adds the step, unless it starts another decision. Every decision begins with the same first rule or table.
    pub fn extend(&mut self, step: &RouteStep) -> bool {
        let starts_over = match (self.actions[0], step.action) {
            (RouteAction::Lookup { table: first, .. }, RouteAction::Lookup { table, .. }) => first == table,
            (first, action) => first == action,
        };
        self.is_over |= step.key != self.key || starts_over;
        if !self.is_over {
            self.netns = self.netns.or(step.netns);
            self.actions.push(step.action);
        }
        !self.is_over
    }
}
