//! Turns the tables in `schema` into code. Each names every field and variant of a model type, so a type that gains one
//! does not compile until its table has it too.

/// `Type { 0 first, 1 second }` is the array of those fields. With `2 third = VALUE`, a file that lacks the field gives
/// that value instead of the neutral one of its type. An attribute before the type goes to its `read`.
macro_rules! structs {
    ($($(#[$inline:meta])? $name:ident { $($number:literal $field:ident $(= $absent:expr)?),* $(,)? })*) => {$(
        const _: () = $crate::wire::macros::assert_consecutive(&[$($number),*]);

        impl Wire for $name {
            fn write(&self, out: &mut Out) {
                let Self { $($field),* } = self;
                out.array([$($number),*].len());
                $($field.write(out);)*
            }

            $(#[$inline])?
            fn read(input: &mut Input) -> Result<Self, Fault> {
                let mut fields = input.fields()?;
                let value = Self { $($field: next_field!(fields, input $(, $absent)?)),* };
                fields.finish(input)?;
                Ok(value)
            }

            fn heap_bytes(&self, measure: Measure) -> usize {
                0 $(+ self.$field.heap_bytes(measure))*
            }
        }
    )*};
}

macro_rules! next_field {
    ($fields:ident, $input:ident) => {
        $fields.next($input)?
    };
    ($fields:ident, $input:ident, $absent:expr) => {
        if $fields.advance() { Wire::read($input)? } else { $absent }
    };
}

/// As `structs`, for types whose fields are written as changes from an earlier value.
macro_rules! changing_structs {
    ($($name:ident { $($number:literal $field:ident),* $(,)? })*) => {$(
        structs! { $name { $($number $field),* } }

        impl Changes for $name {
            fn write_changes(&self, old: Option<&Self>, out: &mut Out) {
                out.array([$($number),*].len());
                $(changes::write_field(&self.$field, old.map(|old| &old.$field), out);)*
            }

            fn read_changes(input: &mut Input, old: Option<&Self>, gaps: &mut Gaps) -> Result<Self, Fault> {
                let mut fields = input.fields()?;
                let value = Self {
                    $($field: changes::read_field(input, &mut fields, old.map(|old| &old.$field), gaps, $number)?),*
                };
                fields.finish(input)?;
                Ok(value)
            }
        }
    )*};
}

/// `Type { 0 Plain, 1 Tuple(a), 2 Named { a, b } }` is a variant's number, in an array with its fields if it has any.
/// With `_ => VALUE` last, an unknown variant is read as that value, instead of being skipped.
macro_rules! enums {
    ($($(#[$inline:meta])? $name:ident {
        $($number:literal $variant:ident $(($($item:ident),*))? $({ $($field:ident),* })?),* $(,)?
        $(_ => $fallback:expr)?
    })*) => {$(
        const _: () = $crate::wire::macros::assert_consecutive(&[$($number),*]);

        impl Wire for $name {
            fn write(&self, out: &mut Out) {
                match self {$(
                    Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        let fields: &[&str] = &[$($(stringify!($item)),*)? $($(stringify!($field)),*)?];
                        out.variant($number, fields.len());
                        $($($item.write(out);)*)?
                        $($($field.write(out);)*)?
                    }
                )*}
            }

            $(#[$inline])?
            #[allow(unused_mut, reason = "some enums have no fields")]
            fn read(input: &mut Input) -> Result<Self, Fault> {
                let read_known = |input: &mut Input| {
                    let (number, mut fields) = input.variant()?;
                    let value = match number {
                        $($number => {
                            $($(let $item = fields.next(input)?;)*)?
                            $($(let $field = fields.next(input)?;)*)?
                            Self::$variant $(($($item),*))? $({ $($field),* })?
                        })*
                        _ => return Err(Fault::Unknown),
                    };
                    fields.finish(input)?;
                    Ok(value)
                };
                $(let read_known = |input: &mut Input| Ok(input.or_skip(read_known)?.unwrap_or_else(|| $fallback));)?
                read_known(input)
            }

            #[allow(unused_variables, reason = "some enums have no fields")]
            fn heap_bytes(&self, measure: Measure) -> usize {
                match self {$(
                    Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        0 $($(+ $item.heap_bytes(measure))*)? $($(+ $field.heap_bytes(measure))*)?
                    }
                )*}
            }
        }
    )*};
}

/// A struct with one unnamed field is written as that field.
macro_rules! newtypes {
    ($($name:ident),* $(,)?) => {$(
        impl Wire for $name {
            fn write(&self, out: &mut Out) {
                self.0.write(out);
            }

            #[inline(always)]
            fn read(input: &mut Input) -> Result<Self, Fault> {
                Wire::read(input).map(Self)
            }

            fn absent() -> Option<Self> {
                Wire::absent().map(Self)
            }

            fn heap_bytes(&self, measure: Measure) -> usize {
                self.0.heap_bytes(measure)
            }
        }
    )*};
}

/// These are written whole whenever they have changed.
macro_rules! replaced_whole {
    ($($name:ty),* $(,)?) => {$(
        impl Changes for $name {}
    )*};
}

/// Lists of these are written as edits. An item that has changed is a new item.
macro_rules! list_items {
    ($($name:ty),* $(,)?) => {$(
        impl Changes for $name {}
        impl ListItem for $name {}
    )*};
}

/// Writes an entry with these fields.
macro_rules! write_entry {
    ($out:expr, $kind:expr $(, $field:expr)*) => {{
        $out.variant($kind, [$(stringify!($field)),*].len());
        $($field.write($out);)*
    }};
}

/// A field's number is its position in the array.
pub const fn assert_consecutive(numbers: &[usize]) {
    let mut position = 0;
    while position < numbers.len() {
        assert!(numbers[position] == position, "number from 0 on, and add at the end");
        position += 1;
    }
}
