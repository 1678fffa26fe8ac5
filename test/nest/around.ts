// For what applications write themselves. Decorators from npm are tested in test/integrations.

/** Makes a decorator that keeps the method's metadata, as those for tracing and transactions do. */
export const around =
  (wrap: (proceed: (...args: unknown[]) => any, args: unknown[]) => unknown): MethodDecorator =>
  (_prototype, _name, descriptor: PropertyDescriptor) => {
    const original = descriptor.value;
    descriptor.value = function (...args: unknown[]) {
      return wrap(original.bind(this), args);
    };
    for (const key of Reflect.getMetadataKeys(original))
      Reflect.defineMetadata(key, Reflect.getMetadata(key, original), descriptor.value);
  };
