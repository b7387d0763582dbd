//! The result of reading a part of a node's state.

/// A failed read is not an empty table, so nothing may be concluded from what a [`Reading`] lacks unless it is a value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reading<T> {
    #[default]
    NotAsked,
    Failed {
        error: String,
    },
    Value(T),
}

impl<T> Reading<T> {
    pub fn value(&self) -> Option<&T> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }

    pub fn value_mut(&mut self) -> Option<&mut T> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }

    pub fn error(&self) -> Option<&str> {
        if let Self::Failed { error } = self { Some(error) } else { None }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Reading<U> {
        match self {
            Self::NotAsked => Reading::NotAsked,
            Self::Failed { error } => Reading::Failed { error },
            Self::Value(value) => Reading::Value(change(value)),
        }
    }
}

impl<T> Reading<Vec<T>> {
    /// What is known to be there, which is nothing unless the read succeeded.
    pub fn items(&self) -> std::slice::Iter<'_, T> {
        self.value().map_or(&[][..], Vec::as_slice).iter()
    }
}

impl<T> From<std::io::Result<T>> for Reading<T> {
    fn from(result: std::io::Result<T>) -> Self {
        result.map_or_else(|error| Self::Failed { error: error.to_string() }, Self::Value)
    }
}
